"""The guard's warnings of late ranks, and of silent ones where it cannot see a call end."""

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

from commcheck._guard.diagnose import monitor
from commcheck.testing._launch import launch
from guard.helpers import group_on_unknown_backend, linger, set_timings, signal_store, start_guard
from waiting import has_ended, wait_for


def guarded_group(ranks=None):
    """A group whose calls' ends are unseen, and the queue of what the guard logs."""
    start_guard()
    logging.getLogger("commcheck").addHandler(QueueHandler(log := queue.SimpleQueue()))
    group = group_on_unknown_backend(ranks)
    dist.barrier()
    return group, log


def await_warning(log, words="may be waiting"):
    while words not in (text := log.get(timeout=30).getMessage()):
        pass
    return text


def logged(log, words):
    texts = [log.get().getMessage() for _ in range(log.qsize())]
    return [text for text in texts if words in text]


def outlive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        wait_for(lambda: has_ended(process))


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


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_frozen_rank_is_named_by_one_that_was_late_itself(monkeypatch, capsys, tmp_path, hosts):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        if rank == 1:
            wait_for((tmp_path / "missed").exists)
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if rank == 0:
            await_warning(log, "waiting: all_reduce")
            (tmp_path / "missed").touch()
            work.wait()
            os.kill(os.getpid(), signal.SIGSTOP)
        work.wait()
        time.sleep(0.05)  # The guard may start to watch call 1, if the hosts have not agreed on it.
        report_an_unanswered_call(group, log)

    launch(run, 2, hosts=hosts, may_die=[1], abandon=[0])
    call = "call 2 " if hosts == 1 else "call [12] "
    assert re.search(rf"(?s){call}.* for rank 0\n.*process is stopped", capsys.readouterr().out)


def test_a_late_rank_is_named_again_when_it_freezes(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        if rank == 0:
            wait_for((tmp_path / "missed").exists)
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        await_warning(log, "still waiting: all_reduce")
        (tmp_path / "missed").touch()
        print(await_warning(log), flush=True)
        os._exit(0)

    launch(run, 2, may_die=[1], abandon=[0])
    assert re.search(r"(?s)for rank 0\n.*process is stopped", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("fate", "words"),
    [(None, "still waiting"), (signal.SIGSTOP, "is stopped"), (signal.SIGKILL, "killed")],
    ids=["late", "frozen", "killed"],
)
def test_ranks_that_run_ahead_give_one_warning(monkeypatch, capsys, tmp_path, fate, words):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        if rank == 0:
            if fate:
                os.kill(os.getpid(), fate)
            signal.pause()
        if rank < 3:
            wait_for((tmp_path / "ahead").exists)
        for _ in range(10 * rank):  # so that each rank's guard watches another call
            dist.all_reduce(torch.ones(1), group=group, async_op=True)
        (tmp_path / "ahead").touch()
        texts, give_up = [], time.monotonic() + 30
        while not (tmp_path / "warned").exists() and time.monotonic() < give_up:
            texts += [text for text in logged(log, words) if "all_reduce" in text]
            if texts:
                (tmp_path / "warned").touch()
            time.sleep(0.05)
        linger()
        print(*texts, *logged(log, words), sep="\n", flush=True)
        # A rank that left earlier would be missed by the others.
        (tmp_path / f"done{rank}").touch()
        for other in 1, 2, 3:
            wait_for((tmp_path / f"done{other}").exists)
        os._exit(0)

    launch(run, 4, may_die=range(4), abandon=[0])
    assert len(re.findall(r"all_reduce .* waited .* for ranks? 0", capsys.readouterr().out)) == 1


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_store_is_reported_once(monkeypatch, fate):
    monkeypatch.setenv("COMMCHECK_LINKS", "0")
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        (first, log), second = guarded_group(), group_on_unknown_backend()
        dist.barrier()
        if rank == 0:
            signal_store(fate)
        dist.barrier()
        for group in first, second:
            dist.all_reduce(torch.ones(1), group=group)
        await_warning(log, "cannot reach the job's store")
        linger()
        dist.barrier()
        assert not logged(log, "commcheck")
        dist.barrier()
        if rank == 0 and fate == signal.SIGSTOP:
            signal_store(signal.SIGCONT)

    launch(run, 2, hosts=2)


def test_without_the_store_an_ended_rank_may_have_finished(monkeypatch):
    monkeypatch.setenv("COMMCHECK_LINKS", "0")
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        if rank == 0:
            signal_store(signal.SIGKILL)
        dist.barrier()
        dist.all_reduce(torch.ones(1), group=group)
        await_warning(log, "cannot reach the job's store")
        dist.barrier()
        if rank == 1:
            assert re.search(r"(?s)for rank 0\n.*killed or finished.*store", await_warning(log))

    launch(run, 2, hosts=2)


def test_ranks_that_are_done_do_not_take_the_waiting_ranks_turn(monkeypatch, tmp_path):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        monitor._SMALL_GROUP = 0
        _, log = guarded_group()
        if rank == 0:
            for other in 1, 2, 3:
                wait_for((tmp_path / f"sent{other}").exists)
        if rank == 4:
            wait_for((tmp_path / "missed").exists)
        parts = [torch.ones(1) for _ in range(5)] if rank == 0 else None
        work = dist.gather(torch.ones(1), parts, 0, async_op=True)
        (tmp_path / f"sent{rank}").touch()
        if rank == 0:
            assert "for rank 4" in await_warning(log, "still waiting: gather")
            (tmp_path / "missed").touch()
        work.wait()
        wait_for((tmp_path / "missed").exists)

    launch(run, 5)


def test_a_newcomer_does_not_take_the_turn_of_a_rank_that_has_waited_long(monkeypatch, tmp_path):
    def run(rank):
        monitor._SMALL_GROUP = 0
        if rank == 0:
            os.environ["COMMCHECK_WARN_AFTER"] = "0.6"
        else:  # It asks at every tick, as a newcomer nearly does, and never finds the call late.
            set_timings(longest_pause=0)
        group, log = guarded_group()
        if rank == 2:
            wait_for((tmp_path / "missed").exists)
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        if rank == 0:
            assert "for rank 2" in await_warning(log, "still waiting: all_reduce")
            (tmp_path / "missed").touch()
        work.wait()

    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "1000")
    launch(run, 3)


def test_each_stall_among_calls_made_ahead_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")
    log = tmp_path / "log"

    def await_report(number):
        wait_for(lambda: f"still waiting: recv (call {number} " in log.read_text())

    def run(rank):
        guarded_group()
        logging.getLogger("commcheck").addHandler(logging.FileHandler(log))
        if rank == 0:
            for work in [dist.irecv(torch.ones(1), 1) for _ in range(2)]:
                work.wait()
            return
        for number in 1, 2:
            await_report(number)
            dist.send(torch.ones(1), 0)

    launch(run, 2)
    assert log.read_text().count("still waiting: recv") == 2


def test_a_rank_that_freezes_after_another_has_recovered_is_named(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        if rank == 2:
            wait_for((tmp_path / "recovered").exists)
        if rank > 0:
            os.kill(os.getpid(), signal.SIGSTOP)
            signal.pause()
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert "for rank 1" in await_warning(log)
        os.kill(pids[1], signal.SIGCONT)
        (tmp_path / "recovered").touch()
        print(await_warning(log), flush=True)
        os._exit(0)

    launch(run, 3, may_die=[0], abandon=[1, 2])
    assert re.search(r"(?s)for rank 2\n.*process is stopped", capsys.readouterr().out)


@pytest.mark.parametrize(("first", "second"), [(1, 2), (2, 1)])
def test_a_second_rank_that_freezes_is_named_too(monkeypatch, capsys, first, second):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "0.5")

    def run(rank):
        group, log = guarded_group()
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        if rank == first:
            os.kill(os.getpid(), signal.SIGSTOP)
        if rank > 0:
            signal.pause()
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        assert f"for rank {first}" in await_warning(log)
        os.kill(pids[second], signal.SIGSTOP)
        print(await_warning(log), flush=True)
        os._exit(0)

    launch(run, 3, may_die=[0], abandon=[1, 2])
    assert "for ranks 1-2" in capsys.readouterr().out


def test_ranks_that_finish_after_the_stores_host_are_not_called_killed():
    def run(rank):
        group, log = guarded_group([1, 2])
        dist.all_gather_object(pids := [0] * 3, os.getpid())
        if rank > 0:
            outlive(pids[0])
            dist.all_reduce(torch.ones(1), group=group)
        if rank == 2:
            outlive(pids[1])
            linger()
        assert not logged(log, "killed")

    launch(run, 3, hosts=3, store="rank0")
