"""A group's first call: what it asks of the store, and hosts whose ranks cannot all meet."""

import numpy as np
import pytest
import torch.distributed as dist

import strikes
from commcheck import MissingRankError, safe_all_gather, safe_barrier
from commcheck._comm import communicator_of, hosts_of
from commcheck._native import host
from commcheck._rounds import Bootstrap
from commcheck._store import Connection
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict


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
