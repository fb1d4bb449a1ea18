"""The diagnosis against simulated jobs, whose late ranks and deadlocks are known."""

import random
from typing import NamedTuple

import pytest

from commcheck._base import RUNNING, STOPPED, Identity
from commcheck._status.diagnosis import Certainty, RankStatus, Wait, diagnose, unpack_wait

SEEDS = range(500)


class Stall(NamedTuple):
    counts: list[dict[str, int]]  # the calls that each rank has made, by group
    waits: dict[int, Wait]
    late: set[int]

    def statuses(self):
        return {
            rank: RankStatus(
                answered=True,
                answer={
                    "counts": {"run": counts},
                    "wait": self.waits[rank].pack() if rank in self.waits else None,
                },
            )
            for rank, counts in enumerate(self.counts)
        }

    def absent(self, rank):
        wait = self.waits[rank]
        return [r for r in wait.needs if self.counts[r].get(wait.sequence, 0) < wait.number]

    def reached_from(self, rank):
        """The ranks that `rank` waits for, directly or through others."""
        reached, fresh = set(), {rank}
        while (
            fresh := {r for each in fresh & self.waits.keys() for r in self.absent(each)} - reached
        ):
            reached |= fresh
        return reached


def simulate(seed, late_ranks, swaps):
    """Runs blocking calls on random groups until no rank can move."""
    chance = random.Random(seed)
    size = chance.randint(3, 12)
    groups = {
        f"group {number}": sorted(chance.sample(range(size), chance.randint(2, size)))
        for number in range(chance.randint(2, 6))
    }
    order = chance.choices(list(groups), k=20)
    programs = [[name for name in order if rank in groups[name]] for rank in range(size)]
    for program in chance.sample(programs, swaps):
        chance.shuffle(program)
    late = set(chance.sample(range(size), late_ranks))
    for rank in late:
        del programs[rank][chance.randint(0, len(programs[rank])) :]

    counts, waits, moved = [{} for _ in programs], {}, True
    stall = Stall(counts, waits, late)
    while moved:
        moved = False
        for rank, program in enumerate(programs):
            if rank in waits and not stall.absent(rank):
                del waits[rank]
                moved = True
            if program and rank not in waits:
                name = program.pop(0)
                number = counts[rank][name] = counts[rank].get(name, 0) + 1
                call = "run", name, number, groups[name], "all_reduce", "train.py:1"
                waits[rank], moved = Wait(*call, 10.0, Certainty.CERTAIN), True
    return stall


def views(late_ranks, swaps):
    """Each stalled rank of each seed's job, as the one that asks."""
    stalls = [simulate(seed, late_ranks, swaps) for seed in SEEDS]
    assert sum(bool(stall.waits) for stall in stalls) > len(SEEDS) / 2
    return [(stall, rank) for stall in stalls for rank in stall.waits]


@pytest.mark.parametrize("late_ranks", [1, 3])
def test_just_the_late_ranks_at_the_ends_of_the_chains_are_blamed(late_ranks):
    for stall, rank in views(late_ranks, swaps=0):
        diagnosis, reached = (
            diagnose(stall.absent(rank), stall.statuses()),
            stall.reached_from(rank),
        )
        assert diagnosis.culprits == sorted(reached - stall.waits.keys()) != []
        assert set(diagnosis.culprits) <= stall.late
        assert diagnosis.victims == {r: stall.absent(r) for r in reached & stall.waits.keys()}
        assert not diagnosis.deadlock


@pytest.mark.parametrize("late_ranks", [0, 1])
def test_a_deadlock_is_found_just_where_ranks_wait_in_a_cycle(late_ranks):
    for stall, rank in views(late_ranks, swaps=2):
        diagnosis = diagnose(stall.absent(rank), stall.statuses())
        cycle = {r for r in stall.reached_from(rank) if r in stall.reached_from(r)}
        assert bool(diagnosis.deadlock) == bool(cycle)
        if cycle:
            assert diagnosis.certainty is Certainty.CERTAIN
            assert cycle <= diagnosis.deadlock.keys()
            assert set() < set(diagnosis.culprits) <= diagnosis.deadlock.keys()


def test_a_cycle_of_waits_that_may_end_is_only_likely():
    for stall, rank in views(late_ranks=0, swaps=2):
        waits = {r: wait._replace(certainty=Certainty.BLOCKED) for r, wait in stall.waits.items()}
        diagnosis = diagnose(stall.absent(rank), stall._replace(waits=waits).statuses())
        assert diagnosis.deadlock and diagnosis.certainty is Certainty.BLOCKED


def test_the_order_of_the_answers_does_not_matter():
    for stall, rank in views(late_ranks=1, swaps=1):
        absent, statuses = stall.absent(rank), stall.statuses()
        backwards = diagnose(absent[::-1], dict(reversed(statuses.items())))
        assert backwards == diagnose(absent, statuses)


def test_a_rank_that_has_only_just_begun_to_wait_ends_its_chain():
    for stall, rank in views(late_ranks=1, swaps=0):
        absent = stall.absent(rank)
        assert diagnose(absent, stall.statuses(), least_wait=11.0).culprits == absent


def test_a_wait_survives_packing():
    for stall, rank in views(late_ranks=1, swaps=0):
        unpacked = unpack_wait((wait := stall.waits[rank]).pack())
        assert unpacked._replace(needs=list(unpacked.needs)) == wait


@pytest.mark.parametrize(("state", "culprits"), [(RUNNING, [2]), (None, [2]), (STOPPED, [1])])
def test_a_silent_rank_whose_call_is_in_the_ledger_is_blamed_only_if_stopped(state, culprits):
    wait = Wait("run", "group", 1, range(3), "call", "site", 10.0, Certainty.BLOCKED, posted=[0, 1])
    who = Identity("host", 1, "machine", 0.0, 0.0, 0.0, "0")
    statuses = {
        0: RankStatus(answered=True, answer={"counts": {"run": {"group": 1}}, "wait": wait.pack()}),
        1: RankStatus(who, state),
        2: RankStatus(who, RUNNING),
    }
    assert diagnose([0], statuses).culprits == culprits
