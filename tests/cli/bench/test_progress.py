"""A rank's state is read off its stack, so moving or renaming a file could change it."""

import os
import threading

import torch
import torch.distributed as dist

import commcheck
from commcheck._base.threads import start_thread
from commcheck._cli.bench.heartbeat import DONE, IN_CALL, WAITING, WORKING
from commcheck._cli.bench.latencies import Latencies
from commcheck._cli.bench.measure import calls, coordinator
from commcheck._cli.bench.measure.progress import RankProgress, locate
from commcheck.testing._launch import launch
from waiting import wait_for


def state_in(function, work):
    """The state of a thread once `work` has come to `function`, where it blocks."""
    thread = start_thread(work).ident

    def look():
        state, where = locate(thread)
        return function in where.rpartition(" > ")[2] and state

    return wait_for(look)


def test_blocked_threads_are_told_apart(tmp_path):
    def look(rank):
        groups = [dist.new_group() for _ in range(2)]
        store = dist.HashStore()
        if rank == 0:
            transfer = dist.P2POp(dist.irecv, torch.zeros(1), 1, groups[0])
            never = threading.Lock()
            never.acquire()
            states = [
                state_in(" read", lambda: coordinator.read(store, "absent")),
                state_in(" wait_for", lambda: calls.wait_for([transfer])),
                state_in(" all_reduce", lambda: dist.all_reduce(torch.ones(1), group=groups[1])),
                state_in(" <genexpr>", lambda: Latencies().add_times(iter(never.acquire, None))),
            ]
            assert states == [WAITING, IN_CALL, IN_CALL, WORKING]
            checked = start_thread(commcheck.safe_barrier)
            wait_for(lambda: locate(checked.ident)[0] == IN_CALL)
            (tmp_path / "seen").touch()
        wait_for((tmp_path / "seen").exists)
        os._exit(0)  # with threads still blocked

    launch(look, 2, may_die=[0, 1])
    assert (tmp_path / "seen").exists()


def test_the_stack_is_read_only_once_the_steps_stand_still():
    progress = RankProgress()
    progress.thread = threading.get_ident()
    assert progress.heartbeat().where == ""
    assert " locate > " in progress.heartbeat().where
    progress.advance()
    assert progress.heartbeat().where == ""
    progress.done = True
    assert progress.heartbeat().state == DONE
