import time

import numpy as np
import pytest

from commcheck import CorruptionError, safe_all_gather, safe_broadcast, safe_broadcast_str
from commcheck._base import hooks
from commcheck._native import crc32c, host, links
from commcheck.testing import DeadRank, FlippedBit, LateRank, Lost, RanksFailed, run_ranks


def checked_call(operation="safe_broadcast"):
    """Begins as a checked call does, and needs no other rank."""
    for hook in hooks.before_call:
        hook(operation, None)


def test_a_late_rank_sleeps_at_the_chosen_call():
    def calls(rank):
        log = []
        time.sleep = log.append
        for operation in ("safe_barrier", "safe_gather", "safe_barrier", "safe_barrier"):
            checked_call(operation)
            log.append(operation)
        return log

    punctual, late = run_ranks(calls, 2, faults=[LateRank(1, 9, call=2, operation="safe_barrier")])
    assert late == [*punctual[:2], 9, *punctual[2:]]


def test_a_dead_rank_dies_at_the_chosen_call(capsys):
    def calls(rank):
        for call in (1, 2, 3):
            checked_call()
            print(call)
        return "done"

    assert run_ranks(calls, 2, faults=[DeadRank(0, call=2)]) == [
        Lost("was killed by SIGKILL"),
        "done",
    ]
    out = capsys.readouterr().out
    assert "[rank 0] 1" in out
    assert "[rank 0] 2" not in out


def on_each_route(ranks, *faults):
    marks = [pytest.mark.ranks(ranks, hosts=hosts, faults=faults) for hosts in (1, 2, ranks)]
    return pytest.mark.parametrize("route", [pytest.param(i, marks=m) for i, m in enumerate(marks)])


@on_each_route(4, FlippedBit(2, call=2), FlippedBit(1, call=4))
def test_exactly_one_bit_flips_and_is_not_passed_on(rank, route):
    for victim in (2, 1):
        safe_broadcast(data := np.zeros(5 << 20, np.uint8))
        with pytest.raises(CorruptionError) as caught:
            safe_broadcast(data)
        assert caught.value.ranks == (0, victim)
        assert np.unpackbits(data).sum() == (rank == victim)


@on_each_route(3, FlippedBit(1, sender=0), FlippedBit(2, operation="safe_broadcast_str"))
def test_small_payloads_are_struck_too(rank, route):
    with pytest.raises(CorruptionError, match="from rank 0 changed on their way to rank 1"):
        safe_all_gather(np.zeros(1))
    safe_all_gather(np.zeros(1))
    with pytest.raises(CorruptionError, match="from rank 0 changed on their way to rank 2"):
        safe_broadcast_str("short")
    assert safe_broadcast_str("short" * (rank == 0)) == "short"


@pytest.mark.parametrize("hosts", [1, 2])
def test_only_the_transports_own_checksum_finds_the_bit(hosts):
    def without_checksums(rank):
        safe_broadcast(data := np.zeros(100_000, np.uint8))
        real_extend = crc32c.extend
        for kind in host.Stream, links.Flow:
            kind.digests = lambda each, real=kind.digests: [[0] * len(row) for row in real(each)]
        # Records are bytes, and keep their checksum.
        crc32c.extend = lambda part, *crc: real_extend(part, *crc) * isinstance(part, bytes)
        return int(safe_broadcast(data).sum())

    assert run_ranks(without_checksums, 2, hosts=hosts, faults=[FlippedBit(1, call=2)]) == [0, 1]


@pytest.mark.parametrize(
    ("fault", "why"),
    [(DeadRank(0, call=2), "made 1 such checked call"), (FlippedBit(0), "received no such bytes")],
)
def test_a_fault_that_never_strikes_fails_the_run(fault, why):
    with pytest.raises(RanksFailed, match=f"never struck: the rank {why}"):
        run_ranks(lambda rank: checked_call(), 1, faults=[fault])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DeadRank(-1),
        lambda: DeadRank(0, call=0),
        lambda: LateRank(0, seconds=-1),
        lambda: FlippedBit(0, sender=-1),
    ],
)
def test_bad_faults_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()
