"""The comparison of steps, on seeded jobs of any size."""

import random

import pytest

from commcheck._native.guard import StepClock
from commcheck._status import lateness


def paces(work, size, groups=lambda rank: ["0"], links=lambda rank: [], delay=lambda rank: 0):
    """Of 48 steps in which all wait for the slowest. `work(rank)` is in milliseconds."""
    steps = [[] for _ in range(size)]
    for number in range(48):
        busy = [(round(1000 * work(rank)), round(1000 * delay(rank))) for rank in range(size)]
        length = max(map(sum, busy)) + 2000
        for own, (worked, delayed) in zip(steps, busy, strict=True):
            own.append([number, length, length - worked - delayed, delayed, worked])
    return {
        rank: {"steps": own, "on_gpu": False, "groups": groups(rank), "links": links(rank)}
        for rank, own in enumerate(steps)
    }


def guilty(paces):
    found = lateness.suspects(lateness.compare(paces))
    return [rank for rank, evidence in found.items() if evidence.chance < 3e-5 / len(paces)]


@pytest.mark.parametrize("size", [2, 3, 8, 1024])
def test_only_the_slow_rank_stands_out(size):
    noise = random.Random(size)
    job = paces(lambda rank: noise.gauss(120 if rank == size - 1 else 100, 3), size)
    assert guilty(job) == [size - 1]
    assert lateness.of_ranks(job)[size - 1].share == pytest.approx(20 / 122, abs=0.02)


@pytest.mark.parametrize("spread", [0.05, 0.2, 1])
def test_chance_makes_no_straggler(spread):
    noise = random.Random(spread)
    for size in [2, 3, 4, 16] * 10:
        assert guilty(paces(lambda _: 100 * noise.lognormvariate(0, spread), size)) == []


def test_a_rank_that_lacks_a_cpu_is_none():
    assert guilty(paces(lambda _: 100, 2, delay=lambda rank: 80 * rank)) == []


def test_a_rank_is_compared_within_its_stage():
    """Three stages of two replicas each, and a call of all ranks in each step."""

    def links(rank):
        return [f"{first}-{first + 2}" for first in (rank - 2, rank) if 0 <= first < 4]

    def job(*work):
        return paces(work.__getitem__, 6, lambda rank: ["0", f"stage {rank // 2}"], links)

    assert guilty(job(50, 50, 100, 100, 60, 60)) == []
    assert guilty(job(50, 50, 100, 120, 60, 60)) == [3]


def test_steps_are_matched_where_one_rank_has_counted_more():
    job = paces(lambda rank: 100 + 20 * rank, 2)
    for step in job[1]["steps"]:
        step[0] += 1000
    assert guilty(job) == [1]


@pytest.mark.parametrize("damage", [None, {}, {"steps": [[1]] * 9}, {"steps": [[0] * 5] * 9}])
def test_a_damaged_pace_gives_no_lateness(damage):
    job = paces(lambda _: 1, 2)
    assert lateness.of_ranks({r: damage and pace | damage for r, pace in job.items()}) == {}


@pytest.mark.parametrize(
    "step",
    [[(1, 1)], [(1, 1), (2, 1)], [(1, 1), (1, 2), (1, 3)], [(1, 1), (1, 2), (2, 1)]],
    ids=["one call", "two lines", "a loop over gradients", "both"],
)
def test_without_backward_passes_a_step_ends_when_a_line_repeats(step):
    clock = StepClock(lambda: -1)
    for call in step * 100:
        clock.note_call(*call)
    assert clock.number == 99 and len(clock.latest()) == 64


def test_a_backward_pass_is_one_step_whatever_its_calls():
    passes = [each for number in range(10) for each in (-1, -1, number, number)]
    clock = StepClock(iter(passes[2:]).__next__)
    for _ in passes[2:]:
        clock.note_call(1, 1)
    assert clock.number == 10
