"""Where the guard cannot see a call end, as on NCCL, a rank that cannot answer gets a warning."""

import contextlib
import logging
import os
import queue
import re
import signal
import time
from logging.handlers import QueueHandler

import psutil
import pytest
import torch
import torch.distributed as dist

import commcheck
from commcheck._guard import interception
from commcheck.testing._launch import launch
from guard.unknown_backend import group_on_unknown_backend


def guarded_group(ranks=None):
    """A group whose calls' ends are unseen, and the queue of what the guard logs."""
    commcheck.guard()
    interception._guard.exchange.met.wait()
    logging.getLogger("commcheck").addHandler(QueueHandler(log := queue.SimpleQueue()))
    group = group_on_unknown_backend(ranks)
    dist.barrier()
    return group, log


def await_warning(log, words="may be waiting"):
    while words not in (text := log.get(timeout=30).getMessage()):
        pass
    return text


def report_an_unanswered_call(group, log):
    dist.all_reduce(torch.ones(1), group=group, async_op=True)
    print(await_warning(log), flush=True)
    os._exit(0)  # Gloo's destructor would wait for the call.


@pytest.mark.parametrize("store", ["agent", "rank0"])
def test_a_killed_rank_is_named_at_once(monkeypatch, capsys, store):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "1000")

    def run(rank):
        group, log = guarded_group()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        report_an_unanswered_call(group, log)

    launch(run, 2, store=store, may_die=[0, 1])
    assert re.search(r"(?s)all_reduce .* for rank 0\n.*killed", capsys.readouterr().out)


def test_a_frozen_rank_is_named_by_one_that_was_late_itself(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "1")

    def run(rank):
        group, log = guarded_group()
        while rank == 1 and not (tmp_path / "missed").exists():
            time.sleep(0.01)
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if rank == 0:
            await_warning(log, "waiting: all_reduce")
            (tmp_path / "missed").touch()
            work.wait()
            os.kill(os.getpid(), signal.SIGSTOP)
        work.wait()
        report_an_unanswered_call(group, log)

    launch(run, 2, may_die=[1], abandon=[0])
    assert re.search(r"(?s)call 2 .* for rank 0\n.*process is stopped", capsys.readouterr().out)


def test_a_lost_store_is_reported_once(monkeypatch):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        (first, log), second = guarded_group(), group_on_unknown_backend()
        dist.barrier()
        if rank == 0:
            os.kill(int(os.environ["COMMCHECK_TEST_STORE_PID"]), signal.SIGKILL)
        dist.barrier()
        for group in first, second:
            dist.all_reduce(torch.ones(1), group=group)
        assert "cannot reach the job's store" in await_warning(log)
        time.sleep(1)
        dist.barrier()
        assert not any("may be waiting" in log.get().getMessage() for _ in range(log.qsize()))

    launch(run, 2, hosts=2)


def test_ranks_that_finish_after_the_stores_host_are_not_called_killed():
    def outlive(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)

    def run(rank):
        group, log = guarded_group([1, 2])
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        if rank > 0:
            outlive(pids[0])
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 2:
            outlive(pids[1])
            time.sleep(3)
        assert not any("killed" in log.get().getMessage() for _ in range(log.qsize()))

    launch(run, 3, hosts=3, store="rank0")
