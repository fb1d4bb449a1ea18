"""A certain deadlock is raised long before the time-out, and nothing else is taken for one."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import commcheck
from commcheck.testing._launch import launch
from guard.faults import FAULTS, SIZE
from guard.helpers import set_timings, start_guard, total

# Long enough for a hurried guard to search several times.
PAUSE = 0.7


@pytest.mark.parametrize(
    ("name", "strict", "hosts", "stuck", "culprits"),
    [
        ("other_tag", False, 1, 2, (0, 1)),
        ("both_send_first", False, 3, 2, (0, 1)),
        ("both_send_first", True, 1, 2, (0, 1)),
        ("other_group", False, 2, 3, (1,)),
    ],
)
def test_every_stuck_rank_raises_the_same_error(name, strict, hosts, stuck, culprits):
    def run(rank):
        from tqdm import tqdm

        start_guard(strict=strict)
        if stuck > 2:  # Two make a deadlock, and the third must have joined it by then.
            set_timings(deadlock_after=1.5)
        # None of these is a way out: an idle pool, a finished callback and tqdm's thread.
        (pool := ThreadPoolExecutor()).submit(int).result()
        dist.barrier(async_op=True).get_future().then(bool).wait()
        try:
            with pool, tqdm():
                FAULTS[name].program(rank)
        except commcheck.MissingRankError as error:
            return error

    errors = launch(run, SIZE, hosts=hosts, group_timeout=1800)[:stuck]
    assert {(str(error), error.ranks) for error in errors} == {(str(errors[0]), culprits)}
    assert re.search(FAULTS[name].cause, str(errors[0])), errors[0]
    assert re.search(r"(?s)Last collectives.*after barrier \(call 1\)", str(errors[0]))


def test_a_rank_that_skips_new_group(capsys):
    def run(rank):
        start_guard()
        if rank != 1:
            dist.new_group()
        with pytest.raises(commcheck.MissingRankError):
            dist.barrier()

    launch(run, SIZE, may_die=[0, 2], group_timeout=1800)
    assert re.search(r"deadlock: rank 1 and .*\n.*new_group", capsys.readouterr().err)


def test_a_cycle_that_an_idle_thread_could_open_is_a_likely_deadlock(job):
    def run(rank):
        groups = dist.new_group(), dist.new_group()

        def open_the_cycle():
            job.await_log("likely deadlock")
            total(groups[1 - rank])

        (helper := threading.Thread(target=open_the_cycle)).start()
        result = total(groups[rank])
        helper.join()
        return result

    assert job.run(run) == [2, 2]
    (warning,) = job.complaints
    assert "warning: likely deadlock: ranks 0-1 wait for each other" in warning
    assert re.search(r"(?s)rank 0 .*of group 1.*rank 1 .*of group 2.*not certain", job.log)


def a_thread_will_send(rank):
    if rank == 0:
        threading.Timer(PAUSE, dist.send, [torch.ones(1), 1]).start()
    if rank < 2:
        dist.recv(torch.ones(1), 1 - rank)
    if rank == 1:
        dist.send(torch.ones(1), 0)


def a_callback_will_send(rank):
    if rank == 2:
        time.sleep(PAUSE)
    work, sends = dist.barrier(async_op=True), []
    if rank == 0:
        work.get_future().then(lambda _: sends.append(dist.isend(torch.ones(1), 1)))
    if rank < 2:
        dist.recv(torch.ones(1), 1 - rank)
    if rank == 1:
        dist.send(torch.ones(1), 0)
    work.wait()


def a_gather_needs_only_its_root(rank):
    """Rank 1 leaves it once the root has come, and only then lets rank 2 in."""
    if rank == 0:
        time.sleep(PAUSE)
    elif rank == 2:
        dist.recv(torch.ones(1), 1)
    dist.gather(torch.ones(1), list(torch.ones(SIZE, 1)) if rank == 0 else None)
    if rank == 1:
        dist.send(torch.ones(1), 2)


def a_wait_will_give_up(rank):
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    work = dist.barrier(async_op=True)
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            work.wait(timedelta(seconds=PAUSE))
        dist.send(torch.ones(1), 1)
    work.wait()


def an_empty_call_needs_nobody(rank):
    """It waits only because both of Gloo's threads are busy."""
    time.sleep(PAUSE * (rank == 2))
    works = [dist.barrier(async_op=True) for _ in range(2)]
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    dist.all_reduce(torch.ones(0))
    if rank == 0:
        dist.send(torch.ones(1), 1)
    for work in works:
        work.wait()


def another_rank_will_send_by_rpc(rank):
    from torch.distributed import rpc

    os.environ["TP_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{Path.cwd()}/rpc", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(str(rank), rank=rank, world_size=SIZE, rpc_backend_options=options)
    if rank == 1:
        dist.recv(torch.ones(1), 0)
    elif rank == 2:
        time.sleep(PAUSE)
        rpc.rpc_sync("0", dist.send, (torch.ones(1), 1))
    dist.barrier()
    rpc.shutdown()


@pytest.mark.parametrize(
    ("program", "strict"),
    [
        (a_thread_will_send, False),
        (a_callback_will_send, False),
        (a_gather_needs_only_its_root, False),
        (a_gather_needs_only_its_root, True),
        (a_wait_will_give_up, False),
        (an_empty_call_needs_nobody, False),
        (another_rank_will_send_by_rpc, False),
    ],
)
def test_a_wait_that_will_end(program, strict, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(rank):
        start_guard(strict=strict)
        set_timings(likely_deadlock_after=60)
        dist.barrier()
        program(rank)
        dist.barrier()

    launch(run, SIZE, group_timeout=1800)
    assert "commcheck guard" not in capsys.readouterr().err
