"""Killed, stopped, interrupted and late ranks: all others raise one verdict."""

import os
import random
import re
import signal
import threading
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
from commcheck._base.timings import Timings
from commcheck._comm import communicator_of
from commcheck._store.client import Connection
from commcheck.testing._launch import launch
from strikes import KILL, STOP, UNHURRIED
from verdicts import attempt, one_verdict
from waiting import Flags, has_ended, is_stopped, wait_for

WORDS = {KILL: "killed", STOP: "its process is stopped"}
each_signal = pytest.mark.parametrize("sign", [KILL, STOP], ids=["kill", "stop"])
# The root, a host's leader, a follower.
VICTIMS = [(1, 0), (1, 2), (2, 0), (2, 2), (2, 3), (4, 1)]


@pytest.fixture
def flags(tmp_path):
    return Flags(tmp_path)


def strike_store(sign):
    store = psutil.Process(int(os.environ["COMMCHECK_TEST_STORE_PID"]))
    store.send_signal(sign)
    wait_for(lambda: has_ended(store) or is_stopped(store))


def test_the_waits_after_a_deadline_add_up_to_at_most_3_seconds():
    usual = Timings()
    assert usual.answer + usual.follow_waits < usual.report
    assert usual.overtime + usual.report <= 3
    assert usual.store_post + usual.store_request <= 3  # if the store is silent
    assert usual.neighbour_interval + usual.call_interval + usual.answer <= 2  # if a rank is killed


@each_signal
@pytest.mark.parametrize(("hosts", "victim"), VICTIMS)
def test_before_a_call(hosts, victim, sign, flags):
    def body(rank):
        process = strikes.processes()[victim]
        safe_barrier()
        if rank == victim:
            flags.wait({0, 1, 2, 3} - {victim})
            strikes.strike(sign)
        strikes.flag_when_waiting(flags)
        strikes.time_out_when(lambda: is_stopped(process))  # a killed rank needs no deadline
        return attempt(safe_broadcast_str, "x")

    results = launch(body, 4, hosts=hosts, may_die=[victim], timings=UNHURRIED)
    assert WORDS[sign] in one_verdict(results, MissingRankError, [victim])


@each_signal
@pytest.mark.parametrize(
    ("hosts", "victim", "links"), [*((*each, True) for each in VICTIMS), (2, 0, False)]
)
def test_in_a_transfer(hosts, victim, links, sign):
    collective = [safe_broadcast, safe_gather, safe_all_gather][(hosts + victim) % 3]

    def body(rank):
        process = strikes.processes()[victim]
        if not links:
            strikes.take_the_store_route()
        safe_barrier()
        if rank == victim:
            strikes.in_transfer(lambda: strikes.strike(sign))
        strikes.time_out_when(lambda: is_stopped(process))
        return attempt(collective, np.zeros(6 << 20, np.uint8))

    results = launch(body, 4, hosts=hosts, may_die=[victim], timings=UNHURRIED)
    assert WORDS[sign] in one_verdict(results, MissingRankError, [victim])


@each_signal
@pytest.mark.parametrize("links", [True, False])
def test_a_leader_that_fails_while_it_waits_is_not_mistaken_for_its_followers(links, sign, flags):
    def body(rank):
        leader = strikes.processes()[2]
        if not links:
            strikes.take_the_store_route()
        safe_barrier()
        if rank == 2 and links:
            rounds = communicator_of(None).rounds
            strikes.while_waiting(lambda: strikes.strike(sign), lambda: rounds.host.wait(0))
        elif rank == 2:
            wait = Connection.wait
            Connection.wait = lambda store, key, *options: (
                strikes.strike(sign) if key.endswith("/verdict") else wait(store, key, *options)
            )
        dist.barrier()
        if rank == 0:
            wait_for(lambda: has_ended(leader) or is_stopped(leader))
        first = attempt(safe_barrier)
        if first.error:
            return first
        strikes.time_out_together(flags, [0, 1, 3])
        return attempt(safe_barrier)

    one_verdict(launch(body, 4, hosts=2, may_die=[2], timings=UNHURRIED), MissingRankError, [2])


@each_signal
@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (2, False)])
def test_the_store_is_lost(hosts, first_call, sign):
    def body(rank):
        strikes.take_the_store_route()
        if not first_call:
            safe_barrier()
        dist.barrier()
        if rank == 0:
            strike_store(sign)
        dist.barrier()
        if sign == STOP:  # an ended store is reported at once
            strikes.set_timings(store_request=0.1, store_post=0.1, store_probe=0.1, report=0.1)
        outcome = attempt(safe_barrier, timeout=0.1 if sign == STOP else None)
        dist.barrier()
        return outcome

    text = one_verdict(launch(body, 4, hosts=hosts), MissingRankError, [])
    assert "cannot reach the job's store" in text


def test_a_lost_store_does_not_make_a_finished_rank_look_killed():
    def body(rank):
        leaders, others = dist.new_group([0, 2]), strikes.processes()[1:]
        safe_barrier()
        if rank == 0:
            wait_for(lambda: all(map(has_ended, others)))
            strike_store(KILL)
            return attempt(safe_barrier, group=leaders, timeout=1)

    error, _ = launch(body, 4, hosts=2)[0]
    assert "cannot reach the job's store" in str(error)
    assert re.search(r"ranks? 1\S* +on this machine, killed or finished", str(error))


@each_signal
def test_on_one_host_the_rank_that_hosts_the_store_is_named_without_it(sign, flags):
    def body(rank):
        process = strikes.processes()[0]
        safe_barrier()
        if rank == 0:
            strikes.in_transfer(lambda: (flags.wait([1, 2]), strikes.strike(sign)))
        else:
            strikes.in_transfer(lambda: flags.set(rank))
        strikes.time_out_when(lambda: is_stopped(process))
        outcome = attempt(safe_broadcast, np.zeros(6 << 20, np.uint8))
        strikes.set_timings(store_request=0.1)  # for the exit
        return outcome

    results = launch(body, 3, store="rank0", may_die=[0])
    assert WORDS[sign] in one_verdict(results, MissingRankError, [0])


@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (1, False), (2, False), (4, False)])
def test_ctrl_c_while_waiting(hosts, first_call, flags):
    def body(rank):
        if not first_call:
            safe_barrier()
        if rank == 3:
            time.sleep(600)
        if rank != 1:
            strikes.flag_when_waiting(flags)
            return attempt(safe_barrier)
        strikes.while_waiting(lambda: strikes.strike(signal.SIGINT), lambda: flags.are_set([0, 2]))
        with pytest.raises(KeyboardInterrupt):
            safe_barrier()
        with pytest.raises(MissingRankError, match="KeyboardInterrupt"):
            safe_barrier()

    results = launch(body, 4, hosts=hosts, abandon=[3], timings=UNHURRIED)
    assert "KeyboardInterrupt" in one_verdict(results, MissingRankError, [1])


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
            time.sleep(delays.uniform(0.01, 0.026) * (rank == 1))
            outcomes.append(attempt(safe_barrier, group=group, timeout=0.02).error)
        dist.barrier()
        return [error and (type(error), error.ranks, str(error)) for error in outcomes]

    first, *others = launch(body, 3, hosts=hosts, timings=UNHURRIED | {"least_round": 0.5})
    assert others == [first, first]
    assert all(outcome[0] is MissingRankError and outcome[1] for outcome in filter(None, first))


@pytest.mark.parametrize(("hosts", "first_call"), [(1, True), (1, False), (2, False)])
@pytest.mark.parametrize("others_stay", [True, False])
def test_a_rank_long_after_the_deadline_does_not_go_on_alone(hosts, first_call, others_stay, flags):
    def body(rank):
        others = strikes.processes()[1:]
        if not first_call:
            safe_barrier()
        if rank:
            strikes.time_out_together(flags, [1, 2])
        else:
            flags.wait(["raised 1", "raised 2"])
            wait_for(lambda: others_stay or all(map(has_ended, others)))
        outcome = attempt(safe_broadcast_str, "x")
        flags.set(f"raised {rank}")
        if others_stay:
            dist.barrier()
        return outcome

    one_verdict(launch(body, 3, hosts=hosts, timings=UNHURRIED), MissingRankError, [0])


def test_a_late_rank_gets_the_verdict_even_after_the_stores_host_has_left(flags):
    def body(rank):
        host = strikes.processes()[0]
        safe_barrier()
        if rank == 3:
            wait_for(lambda: has_ended(host))
        else:
            strikes.time_out_together(flags, [0, 1, 2])
        return attempt(safe_barrier)

    one_verdict(launch(body, 4, hosts=2, store="rank0", timings=UNHURRIED), MissingRankError, [3])


def test_a_rank_that_is_paused_in_the_last_call_keeps_the_store(flags):
    def body(rank):
        paused = strikes.processes()[1]
        safe_barrier()
        resume = threading.Timer(0.3, paused.resume)  # the runner joins it
        if rank == 0:
            flags.wait([1])
            paused.suspend()
            wait_for(lambda: is_stopped(paused))
            resume.start()
        strikes.flag_when_waiting(flags)
        safe_barrier()
        dist.destroy_process_group()

    launch(body, 2, hosts=2, store="rank0", timings=UNHURRIED | {"store_host_linger": 20})


def test_a_store_that_ended_before_the_first_call_is_reported_at_once():
    def body(rank):
        dist.barrier()
        if rank == 0:
            strike_store(KILL)
        dist.barrier()
        return attempt(safe_barrier)

    for error, _ in launch(body, 2):
        assert (type(error), error.ranks) == (MissingRankError, ())
