"""Compares the ranks' steps, and finds the ranks that keep others waiting. Pure.

Ranks that make collectives together take equally long over a step. What differs is how much of it
each spends on its own work. A victim's waits are not its own work, in whichever group they happen,
so only the source stands out. Each rank measures durations on its own clock.
"""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from commcheck._protocol import Pace
from commcheck._status.job.model import Lateness

FEWEST_STEPS = 8
_LATE = 0.08  # of the usual work, by which a rank is late in a step
_FAR_LATE = 0.3
_LEAST_EXCESS = 0.1  # of the usual work, over all steps
_LEAST_SECONDS = 0.0005
_LEAST_SHARE = 0.03  # of the job's time


class ComparedStep(NamedTuple):
    """A step of one rank, in seconds."""

    length: float
    excess: float  # of its own work over the usual
    usual: float  # the own work of its peers
    waited: float  # by its peers
    delayed: float  # their work, for want of a CPU
    computed: float  # the part of the excess that it ran on a CPU


class Evidence(NamedTuple):
    steps: Sequence[ComparedStep]
    late: int  # in so many of them
    chance: float  # of that, if all ranks were alike
    steady: bool  # or else it is late only now and then

    @property
    def seconds(self) -> float:
        """By which it is late, in the mean."""
        return statistics.fmean(step.excess for step in self.steps)

    @property
    def usual(self) -> float:
        return statistics.fmean(step.usual for step in self.steps)

    @property
    def share(self) -> float:
        return self.seconds / statistics.fmean(step.length for step in self.steps)

    @property
    def is_gross(self) -> bool:
        return statistics.median(step.excess - 3 * step.usual for step in self.steps) > 0.05

    @property
    def may_be_slow_core(self) -> bool:
        """A core with a busy sibling, or that a hypervisor shares, is slower now and then."""
        computed = statistics.fmean(step.computed for step in self.steps)
        low, middle, high = statistics.quantiles(step.excess for step in self.steps)
        is_even = self.late == len(self.steps) >= 32 and high - low <= middle / 5
        return computed > self.seconds / 2 and middle < self.usual and not is_even


class Comparison(NamedTuple):
    peers: Sequence[int]  # the ranks that do the same work, this one too
    steps: Sequence[ComparedStep]  # the oldest comes first


def of_ranks(paces: Mapping[int, Pace]) -> dict[int, Lateness]:
    """For each rank that has peers to be compared with. Paces may come from damaged files."""
    try:
        causes = {int(r): str(c) for pace in paces.values() for r, c in pace.get("causes", ())}
        found = {}
        for rank, (_, steps) in compare(paces).items():
            whole = Evidence(steps, 0, 1.0, False)
            share, seconds = min(max(0.0, whole.share), 1.0), max(0.0, whole.seconds)
            found[rank] = Lateness(share, seconds, causes.get(rank, ""))
        return found
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return {}


def compare(paces: Mapping[int, Pace]) -> dict[int, Comparison]:
    timed = {rank: pace for rank, pace in paces.items() if len(pace["steps"]) >= FEWEST_STEPS}
    compared = {}
    for peers in _alike(paces):
        for rank, steps in _compare_steps({r: timed[r] for r in peers if r in timed}).items():
            if len(steps) >= FEWEST_STEPS:
                compared[rank] = Comparison(peers, steps)
    return compared


def suspects(compared: Mapping[int, Comparison]) -> dict[int, Evidence]:
    """The strongest evidence against each rank that has of late cost the job time."""
    far_late = {rank: _count_late(each.steps, _FAR_LATE) for rank, each in compared.items()}
    found = {}
    for rank, (peers, steps) in compared.items():
        evidence = min(_steady_runs(steps), key=lambda each: each.chance, default=None)
        if evidence is None and far_late[rank] >= FEWEST_STEPS:
            others = [far_late[peer] for peer in peers if peer != rank and peer in far_late]
            late, usual = far_late[rank], statistics.median_high(others or [len(steps)])
            if late >= 8 * usual:
                evidence = Evidence(steps, late, _chance(late, late + usual), False)
        if evidence and _is_costly(evidence):
            found[rank] = evidence
    return found


def _steady_runs(steps: Sequence[ComparedStep]) -> Iterator[Evidence]:
    """The stretches up to now in which it is nearly always late, and clearly so."""
    late = 0
    for length, step in enumerate(reversed(steps), 1):
        if not _is_late(step, _LATE):
            continue
        late += 1
        if length >= FEWEST_STEPS and late >= 0.75 * length:
            run = steps[-length:]
            if statistics.median(s.excess - _LEAST_EXCESS * s.usual for s in run) > 0:
                yield Evidence(run, late, _chance(late, length), True)


def _is_costly(evidence: Evidence) -> bool:
    waited = statistics.fmean(step.waited for step in evidence.steps)
    usual, delayed = evidence.usual, statistics.fmean(step.delayed for step in evidence.steps)
    stretch = 1 + delayed / usual if usual else 1  # by which a busy machine lengthens all steps
    is_large = _LEAST_EXCESS * usual <= evidence.seconds <= 2 * waited
    return is_large and evidence.share * stretch >= _LEAST_SHARE


def _is_late(step: ComparedStep, margin: float) -> bool:
    return step.excess > max(margin * step.usual, _LEAST_SECONDS)


def _count_late(steps: Iterable[ComparedStep], margin: float) -> int:
    return sum(_is_late(step, margin) for step in steps)


def _chance(heads: int, tosses: int) -> float:
    return math.ldexp(sum(math.comb(tosses, each) for each in range(heads, tosses + 1)), -tosses)


def _compare_steps(paces: Mapping[int, Pace]) -> dict[int, list[ComparedStep]]:
    if len(paces) < 2:
        return {}
    lengths = {r: statistics.median(step[1] for step in pace["steps"]) for r, pace in paces.items()}
    usual_length = statistics.median_low(lengths.values())
    last = statistics.median_low(pace["steps"][-1][0] for pace in paces.values())
    by_number: dict[float, dict[int, Sequence[float]]] = collections.defaultdict(dict)
    for rank, pace in paces.items():
        if lengths[rank] > 1.6 * usual_length or lengths[rank] < usual_length / 1.6:
            continue  # it means something else by a step
        steps = pace["steps"]
        # A rank may have counted more steps than its peers before they began to work together.
        shift = 0 if abs(steps[-1][0] - last) < len(steps) / 2 else last - steps[-1][0]
        for step in steps:
            by_number[step[0] + shift][rank] = step

    compared = collections.defaultdict(list)
    for _, steps_now in sorted(by_number.items()):
        if len(steps_now) < max(2, len(paces) // 2 + 1):
            continue
        # Time without a CPU is a busy machine's, and nobody's work. It may not have held up a GPU.
        usual = statistics.median_low(
            max(length - waited - (0 if paces[rank]["on_gpu"] else delayed), 0)
            for rank, (_, length, waited, delayed, _) in steps_now.items()
        )
        peers_waited = statistics.median_high(step[2] for step in steps_now.values())
        peers_delayed = statistics.median_high(step[3] for step in steps_now.values())
        peers_ran = statistics.median_low(step[4] for step in steps_now.values())
        for rank, (_, length, waited, delayed, ran) in steps_now.items():
            micros = length, length - waited - delayed - usual, usual, peers_waited, peers_delayed
            compared[rank].append(ComparedStep(*(t / 1e6 for t in (*micros, ran - peers_ran))))
    return compared


def _alike(paces: Mapping[int, Pace]) -> list[list[int]]:
    """The sets of ranks that should do equal work: those linked by groups, within one stage.

    Ranks that pass messages along are stages of a pipeline, and so a group with two of them says
    nothing.
    """
    stages = _components({rank: pace["links"] for rank, pace in paces.items()})
    pipeline_of = {rank: index for index, ranks in enumerate(stages) for rank in ranks}
    members = collections.defaultdict(list)
    for rank, pace in paces.items():
        for name in pace["groups"]:
            members[name].append(rank)
    even = {
        name
        for name, ranks in members.items()
        if len({pipeline_of[rank] for rank in ranks}) == len(ranks)
    }
    return _components({rank: even.intersection(pace["groups"]) for rank, pace in paces.items()})


def _components(edges: Mapping[int, Iterable[Hashable]]) -> list[list[int]]:
    """Ranks that have an edge in common are connected."""
    leaders = {rank: rank for rank in edges}

    def leader(rank: int) -> int:
        while leaders[rank] != rank:
            leaders[rank] = leaders[leaders[rank]]
            rank = leaders[rank]
        return rank

    first: dict[Hashable, int] = {}
    for rank, own in edges.items():
        for edge in own:
            leaders[leader(rank)] = leader(first.setdefault(edge, rank))
    components = collections.defaultdict(list)
    for rank in sorted(edges):
        components[leader(rank)].append(rank)
    return list(components.values())
