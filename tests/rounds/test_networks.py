"""Hosts as network namespaces, each with its own /dev/shm."""

import os
import subprocess

import pytest
import torch

import netns
import strikes
from commcheck import (
    CorruptionError,
    MissingRankError,
    safe_all_gather,
    safe_barrier,
    safe_broadcast,
)
from commcheck._comm import hosts_of, own_call
from verdicts import attempt, one_verdict
from waiting import Flags


def exchange(rank):
    gathered = safe_all_gather(torch.full((500_000,), rank))
    assert [t.unique().tolist() for t in gathered] == [[r] for r in range(len(gathered))]
    assert (safe_broadcast(torch.full((500_000,), rank), 1) == 1).all()
    return hosts_of(), os.listdir("/dev/shm")


def test_ranks_that_share_a_name_but_not_memory_are_two_hosts():
    with netns.Network([netns.HostSpec(hostname="twin")] * 2) as net:
        assert net.run(exchange, 4) == [([[0, 1], [2, 3]], [])] * 4


def test_a_small_full_or_read_only_shm_gives_the_store_route():
    specs = [
        netns.HostSpec(shm_size="64m"),
        netns.HostSpec(shm_size="80m"),
        netns.HostSpec(shm_read_only=True),
    ]
    with netns.Network(specs) as net:
        net.hosts[1].run("fallocate", "-l", "80MiB", "/dev/shm/filler")
        for rank, (hosts, files) in enumerate(net.run(exchange, 6)):
            assert hosts == [[r] for r in range(6)]
            assert [name for name in files if name != "filler"] == [], rank


def test_a_bit_flipped_on_the_wire():
    with netns.Network(2) as net:

        def body(rank):
            data = torch.ones(8192) * (rank == 0)
            outcome = attempt(safe_broadcast, data)
            assert torch.equal(safe_broadcast(data), torch.ones(8192))
            return outcome

        net.flip_bit(*net.hosts)
        text = one_verdict(net.run(body, 4), CorruptionError, [0, 2, 3])
        assert "ranks 2-3  wrong data from rank 0 within bytes 0-32767" in text
        assert net.flips() == 1


@pytest.mark.parametrize("when", ["before", "in a transfer"])
def test_a_partition(when, tmp_path):
    flags = Flags(tmp_path)
    with netns.Network(3) as net:

        def body(rank):
            def cut():
                flags.wait([0, 1])
                net.partition(net.hosts[2])
                strikes.set_timings(store_request=0.1, store_post=0.1, report=0.1)
                flags.set("cut")

            safe_barrier()
            if rank != 2:
                strikes.flag_when_waiting(flags)
            elif when == "before":
                cut()
            else:
                strikes.in_transfer(cut)
            strikes.time_out_when(lambda: flags.are_set(["cut"]))
            return attempt(safe_broadcast, torch.ones(2 << 20))

        *inside, (error, _) = net.run(body, timings=strikes.UNHURRIED | {"answer": 1.0})
    assert "not answering" in one_verdict(inside, MissingRankError, [2])
    assert type(error) is MissingRankError and error.ranks == ()


def test_a_broken_link_between_ranks_that_both_reach_the_store(tmp_path):
    def is_stuck(rank):
        call = own_call()
        return call.comm.rounds.number == 5 if rank == 1 else call.moving

    with netns.Network(3) as net:

        def body(rank):
            safe_barrier()
            if rank == 0:
                net.partition(net.hosts[0], net.hosts[2])
            safe_barrier()
            flags = Flags(tmp_path)
            # Rank 1 has its data, and waits in the next round.
            strikes.while_waiting(lambda: flags.set(rank), lambda: is_stuck(rank))
            strikes.time_out_when(lambda: flags.are_set(range(3)))
            return attempt(safe_broadcast, torch.ones(50_000))

        results = net.run(body, store_place=net.switch.place, timings=strikes.UNHURRIED)
    text = one_verdict(results, MissingRankError, [0, 2])
    assert "rank 2  receiving from rank 0" in text


def test_killing_every_rank_leaves_no_segment_and_none_is_open_to_others(tmp_path):
    def body(rank):
        safe_barrier()
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        (link,) = [p for p in links if "/dev/shm/commcheck-" in os.path.realpath(p)]
        assert (os.stat(link).st_mode & 0o777, os.stat(link).st_nlink) == (0o600, 0)
        Flags(tmp_path).set(rank)
        Flags(tmp_path).wait(range(3))
        strikes.strike(strikes.KILL)

    with netns.Network(1) as net:
        net.run(body, 3, may_die=range(3))
        assert subprocess.check_output([*net.hosts[0].prefix, "ls", "-A", "/dev/shm"]) == b""
