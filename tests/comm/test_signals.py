"""Killed, stopped, interrupted and late ranks: one verdict, by the deadline plus 3 s."""

import os
import random
import re
import signal
import time

import numpy as np
import psutil
import pytest
import torch.distributed as dist

import strikes
from commcheck import (
    MissingRankError,
    safe_all_gather,
    safe_barrier,
    safe_broadcast,
    safe_broadcast_str,
    safe_gather,
)
from commcheck.testing._launch import launch
from strikes import KILL, STOP
from verdicts import attempt, one_verdict
from waiting import has_ended, wait_for

DEADLINE = 1.0
BOUND = DEADLINE + 3
WORDS = {KILL: "killed", STOP: "its process is stopped"}
each_signal = pytest.mark.parametrize("sign", [KILL, STOP], ids=["kill", "stop"])
# The root, a host's leader, a follower.
VICTIMS = [(1, 0), (1, 2), (2, 0), (2, 2), (2, 3), (4, 1)]


@each_signal
@pytest.mark.parametrize(("hosts", "victim"), VICTIMS)
def test_before_a_call(hosts, victim, sign):
    def body(rank):
        safe_barrier()
        dist.barrier()
        if rank == victim:
            time.sleep(0.2)
            strikes.strike(sign)
        return attempt(safe_broadcast_str, "x", timeout=DEADLINE)

    results = launch(body, 4, hosts=hosts, may_die=[victim])
    assert WORDS[sign] in one_verdict(results, MissingRankError, [victim], BOUND)


@each_signal
@pytest.mark.parametrize(("hosts", "victim"), VICTIMS)
def test_in_a_transfer(hosts, victim, sign):
    collective = [safe_broadcast, safe_gather, safe_all_gather][(hosts + victim) % 3]

    def body(rank):
        data = np.zeros(24 << 20, np.uint8)
        safe_barrier()
        if rank == victim:
            strikes.in_transfer(lambda: strikes.strike(sign))
        return attempt(collective, data, timeout=2 * DEADLINE)

    results = launch(body, 4, hosts=hosts, may_die=[victim])
    assert WORDS[sign] in one_verdict(results, MissingRankError, [victim], BOUND + DEADLINE)


@each_signal
def test_a_leader_that_fails_while_it_waits_is_not_mistaken_for_its_followers(sign):
    def body(rank):
        safe_barrier()
        if rank == 2:
            strikes.after(0.3, strikes.strike, sign)
        if rank == 0:
            time.sleep(0.6)
        first = attempt(safe_barrier, timeout=2)
        if first.error:
            return first
        time.sleep(0.5)
        return attempt(safe_barrier, timeout=1)

    one_verdict(launch(body, 4, hosts=2, may_die=[2]), MissingRankError, [2], 5)


@each_signal
@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (2, False)])
def test_the_store_is_lost(hosts, first_call, sign):
    def body(rank):
        if not first_call:
            safe_barrier()
        dist.barrier()
        if rank == 0:
            os.kill(int(os.environ["COMMCHECK_TEST_STORE_PID"]), sign)
        dist.barrier()
        return attempt(safe_barrier, timeout=DEADLINE)

    text = one_verdict(launch(body, 4, hosts=hosts), MissingRankError, [], BOUND)
    assert "cannot reach the job's store" in text


def test_a_lost_store_does_not_make_a_finished_rank_look_killed():
    def body(rank):
        leaders = dist.new_group([0, 2])
        pids = safe_all_gather(np.array([os.getpid()]))
        others = [psutil.Process(int(pid[0])) for pid in pids[1:]]
        safe_barrier()
        if rank == 0:
            wait_for(lambda: all(map(has_ended, others)))
            os.kill(int(os.environ["COMMCHECK_TEST_STORE_PID"]), KILL)
            return attempt(safe_barrier, group=leaders, timeout=DEADLINE)

    error, _ = launch(body, 4, hosts=2)[0]
    assert "cannot reach the job's store" in str(error)
    assert re.search(r"ranks? 1\S* +on this machine, killed or finished", str(error))


@each_signal
def test_on_one_host_the_rank_that_hosts_the_store_is_named_without_it(sign):
    def body(rank):
        data = np.zeros(24 << 20, np.uint8)
        safe_barrier()
        if rank == 0:
            strikes.in_transfer(lambda: strikes.strike(sign))
        return attempt(safe_broadcast, data, timeout=DEADLINE)

    results = launch(body, 3, store="rank0", may_die=[0])
    assert WORDS[sign] in one_verdict(results, MissingRankError, [0], BOUND)


@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (1, False), (2, False), (4, False)])
def test_ctrl_c_while_waiting(hosts, first_call):
    def body(rank):
        if not first_call:
            safe_barrier()
        if rank == 3:
            time.sleep(60)
        if rank != 1:
            return attempt(safe_barrier, timeout=40)
        strikes.after(0.5, os.kill, os.getpid(), signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            safe_barrier(timeout=40)
        with pytest.raises(MissingRankError, match="KeyboardInterrupt"):
            safe_barrier(timeout=40)

    results = launch(body, 4, hosts=hosts, abandon=[3])
    assert "KeyboardInterrupt" in one_verdict(results, MissingRankError, [1], within=5)


@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (1, False), (2, False), (3, False)])
def test_a_rank_at_the_deadline_never_splits_the_group(hosts, first_call):
    def body(rank):
        delays = random.Random(hosts)
        outcomes = []
        for _ in range(12):
            group = dist.new_group()
            if not first_call:
                safe_barrier(group=group)
            dist.barrier()
            time.sleep(delays.uniform(0.04, 0.056) * (rank == 1))
            outcomes.append(attempt(safe_barrier, group=group, timeout=0.05).error)
        dist.barrier()
        return [error and (type(error), error.ranks, str(error)) for error in outcomes]

    first, *others = launch(body, 3, hosts=hosts)
    assert others == [first, first]
    assert all(outcome[0] is MissingRankError and outcome[1] for outcome in filter(None, first))


@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (1, False), (2, False)])
@pytest.mark.parametrize("others_stay", [True, False])
def test_a_rank_long_after_the_deadline_does_not_go_on_alone(hosts, first_call, others_stay):
    def body(rank):
        if not first_call:
            safe_barrier()
        dist.barrier()
        time.sleep(2 * (rank == 0))
        outcome = attempt(safe_broadcast_str, "x", timeout=10 if rank == 0 else 0.4)
        if others_stay:
            dist.barrier()
        return outcome

    one_verdict(launch(body, 3, hosts=hosts), MissingRankError, [0], within=3.4)


def test_a_late_rank_gets_the_verdict_even_after_the_stores_host_has_left():
    def body(rank):
        safe_barrier()
        time.sleep(2 * (rank == 3))
        return attempt(safe_barrier, timeout=0.3)

    one_verdict(launch(body, 4, hosts=2, store="rank0"), MissingRankError, [3])


def test_a_rank_that_is_paused_in_the_last_call_keeps_the_store():
    def body(rank):
        pids = safe_all_gather(np.array(os.getpid()))
        if rank == 0:
            time.sleep(0.5)
            os.kill(int(pids[1]), STOP)
            strikes.after(0.5, os.kill, int(pids[1]), signal.SIGCONT)
        safe_barrier()
        dist.destroy_process_group()
        time.sleep(0.6)  # for the timer, should the destroy not wait

    launch(body, 2, hosts=2, store="rank0")


def test_a_store_that_ended_before_the_first_call_is_reported_at_once():
    def body(rank):
        dist.barrier()
        if rank == 0:
            os.kill(int(os.environ["COMMCHECK_TEST_STORE_PID"]), KILL)
        dist.barrier()
        return attempt(safe_barrier, timeout=40)

    for error, seconds in launch(body, 2):
        assert (type(error), error.ranks) == (MissingRankError, ()) and seconds < 10
