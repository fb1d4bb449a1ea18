"""A group's first call: what it asks of the store, and hosts whose ranks cannot all meet."""

import os

import numpy as np
import pytest
import torch.distributed as dist

import strikes
from commcheck import MismatchError, MissingRankError, safe_all_gather, safe_barrier
from commcheck._comm import communicator_of, hosts_of
from commcheck._native import host
from commcheck._protocol import STALE, Verdict, seal
from commcheck._rounds import Bootstrap
from commcheck._rounds.store import StoreRounds, await_verdict
from commcheck._store import Connection
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict
from waiting import Flags


@pytest.mark.parametrize("hosts", [1, 2])
def test_only_leaders_post_the_second_round_in_the_store(hosts):
    def body(rank):
        keys, append = [], Connection.append
        Connection.append = lambda store, key, line: keys.append(key) or append(store, key, line)
        safe_barrier()
        return [key[-5] for key in keys if key.startswith(communicator_of(None).key)]

    follower, leader = ["1"], ["1", "2"][:hosts]
    assert launch(body, 4, hosts=hosts, timings={"host_setup": 60}) == [leader, follower] * 2


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("odd", [0, 1])
def test_a_rank_without_shared_memory_becomes_a_host(odd, hosts):
    def body(rank):
        def refuse(*_):
            raise OSError("no space")

        if rank == odd:
            host.Segment = refuse
        gathered = safe_all_gather(np.full(5000, rank))
        assert [set(each) for each in gathered] == [{each} for each in range(6)]
        return hosts_of()

    others = [[r for r in range(6) if r != odd and r * hosts // 6 == h] for h in range(hosts)]
    results = launch(body, 6, hosts=hosts, timings={"host_setup": 0.2})
    assert results == [sorted([[odd], *others])] * 6


@pytest.mark.parametrize("hosts", [1, 2])
@pytest.mark.parametrize("victim", [2, 3], ids=["leader", "follower"])
def test_a_rank_that_is_killed_between_the_rounds(victim, hosts):
    def body(rank):
        if rank == victim:
            Bootstrap._meet_on_host = lambda *_: strikes.strike(strikes.KILL)
        dist.barrier()
        return attempt(safe_barrier)

    results = launch(body, 4, hosts=hosts, may_die=[victim], timings=strikes.UNHURRIED)
    assert "killed" in one_verdict(results, MissingRankError, [victim])


def test_a_leader_that_posts_too_late_is_blamed_and_not_its_host(tmp_path):
    flags = Flags(tmp_path)

    def body(rank):
        os.environ["COMMCHECK_WARN_AFTER"] = "600"  # a warning would look too
        post, arrived, append = Bootstrap.post, Bootstrap.arrived, Connection.append

        def post_late(rounds, *arguments):
            if rounds.number == 2:
                flags.set("held")
                flags.wait(["closed"])
                Connection.append = lambda *line: append(*line) or flags.set("posted")
            return post(rounds, *arguments)

        def look_late(*arguments):
            flags.set("closed")
            flags.wait(["posted"])
            return arrived(*arguments)

        Bootstrap.arrived = look_late
        if rank == 2:
            Bootstrap.post = post_late
        if rank == 0:
            rounds = communicator_of(None).rounds
            strikes.time_out_when(
                lambda: flags.are_set(["held"])
                and rounds.client.run(lambda store: rounds.rounds.entries(store, 2))
            )
        return attempt(safe_barrier)

    results = launch(body, 4, hosts=2, timings=strikes.UNHURRIED | {"host_setup": 60})
    assert "arrived just too late" in one_verdict(results, MissingRankError, [2])


@pytest.mark.ranks(2)
def test_a_stale_first_round_does_not_end_the_search_for_neighbours(rank):
    """The records of dead ranks can complete it before the new ones have registered."""
    known, real_attempt, round_of_host = [], Bootstrap._attempt, Bootstrap._round_of_host

    def stale_at_first(rounds, waiter):
        known.append(rounds.watcher.knows_neighbours)
        Bootstrap._round_of_host = round_of_host if known[1:] else lambda *_: Verdict(STALE)
        outcome = real_attempt(rounds, waiter)
        assert rounds._looking.wait(60)
        return outcome

    Bootstrap._attempt = stale_at_first
    strikes.set_timings(host_setup=60)
    safe_barrier()
    assert known == [False, False]


@pytest.mark.parametrize("old", [[0], [0, 1]])
def test_ranks_of_the_first_release_are_told_apart_without_a_time_out(old):
    def as_released(rounds, store, number, own, decide, posted):
        """Its keys are spelt out, since they may never change."""
        (party,) = own
        log = f"{rounds.prefix}/{number}/log"
        entry = {"protocol": 2, "version": "0.0", "site": "old.py:1", "place": "here"}
        store.append(log, seal([party, entry], log))
        if store.add(f"{rounds.prefix}/arrivals", 1) < number * rounds.parties:
            return await_verdict(store, f"{rounds.prefix}/{number}/verdict")
        return rounds.propose(store, number, decide(rounds.entries(store, number)))

    def body(rank):
        if rank in old:
            StoreRounds.take_part = as_released
        return attempt(safe_barrier, timeout=3600)

    odd = [0] if old == [0] else [2]
    assert "incompatible" in one_verdict(launch(body, 3), MismatchError, odd)
