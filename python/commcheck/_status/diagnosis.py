"""Who waits for whom, across all groups, and so which ranks are to blame. Pure.

Every report of an absence or a deadlock, from a checked call or from the guard, is made from this.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from commcheck._base import DEAD, STOPPED, Identity, ranks_by_value
from commcheck._protocol import Answer


class Certainty(enum.IntEnum):
    POSSIBLE = 0  # the call is unfinished, but the rank may be running on
    BLOCKED = 1  # another thread or a time limit may yet release the rank
    CERTAIN = 2  # the rank can make no call until this one ends


class Wait(NamedTuple):
    """The call that a rank waits in. It cannot end before all of `needs` have made it."""

    numbering: str  # checked calls, or the calls that one run of the guard has counted
    sequence: str
    number: int
    needs: Sequence[int]
    title: str
    site: str
    seconds: float
    certainty: Certainty
    root: int | None = None  # if given, the only one of `needs` that it is sure to need
    failed: float = 0.0  # the seconds since the call has raised, if it has
    posted: Sequence[int] = ()  # the ranks whose call its host's ledger has

    @property
    def call(self) -> tuple[str, str, int]:
        return self.numbering, self.sequence, self.number

    def pack(self) -> list[Any]:
        """Most groups are ranges, and so take a few bytes at any size."""
        needs = sorted(self.needs)
        span = range(needs[0], needs[-1] + 1, needs[1] - needs[0]) if needs[1:] else range(0)
        packed = {"range": [span.start, span.stop, span.step]} if list(span) == needs else needs
        return [*self[:3], packed, *self[4:]]


def unpack_wait(packed: Sequence[Any]) -> Wait:
    needs = range(*packed[3]["range"]) if isinstance(packed[3], dict) else tuple(packed[3])
    wait = Wait(*packed)
    return wait._replace(needs=needs, certainty=Certainty(wait.certainty))


class RankStatus(NamedTuple):
    """All that is known of another rank."""

    who: Identity | None = None
    state: str | None = None  # of its process
    exit_reason: str = ""
    answered: bool = False
    answer: Answer = {}  # noqa: RUF012  (or the one that it left when it exited)
    joined: bool = True  # whether it has made, or is known to be able to make, a checked call

    @property
    def is_gone(self) -> bool:
        return bool(self.exit_reason) or self.state == DEAD

    @property
    def wait(self) -> Wait | None:
        packed = self.answer.get("wait")
        return unpack_wait(packed) if packed else None

    def calls_made(self, numbering: str, sequence: str) -> int | None:
        """How many calls of a sequence it has made, if it has said."""
        counts = self.answer.get("counts", {}).get(numbering)
        return None if counts is None else counts.get(sequence, 0)


class Diagnosis(NamedTuple):
    culprits: list[int]
    victims: dict[int, list[int]]  # ranks that only wait, and for whom
    deadlock: dict[int, Wait]  # ranks whose calls wait for each other
    certainty: Certainty = Certainty.POSSIBLE  # of the deadlock


def holding_up(
    number: int,
    counts: Mapping[int, int | None],
    statuses: Mapping[int, RankStatus],
    posted: Mapping[int, bool],
) -> list[int]:
    """Those of the ranks of `counts` that keep call `number` from ending.

    A rank that is silent or dead may have made the call, so it is named only if no other can be.
    `posted` says of some ranks whether a ledger has their call.
    """
    absent = [rank for rank, count in counts.items() if count is not None and count < number]
    silent = [
        rank
        for rank, count in counts.items()
        if count is None and rank in statuses and statuses[rank].who and not statuses[rank].answer
        if not is_merely_slow(statuses[rank], posted.get(rank, False))
    ]
    stopped = [rank for rank in silent if statuses[rank].state == STOPPED]
    return sorted(absent + stopped) or [r for r in silent if posted.get(r) is False] or silent


def is_merely_slow(status: RankStatus, has_posted: bool) -> bool:
    """Whether it has made the call, and nothing but its silence speaks against it."""
    return has_posted and not (status.answer or status.is_gone or status.state == STOPPED)


def posted_calls(waits: Iterable[Wait]) -> dict[tuple[str, str, int], dict[int, bool]]:
    """For each of their calls, `posted` as `holding_up` takes it."""
    posted: dict[tuple[str, str, int], dict[int, bool]] = {}
    for wait in waits:
        posted.setdefault(wait.call, {}).update(dict.fromkeys(wait.posted, True))
    return posted


def diagnose(
    absent: Collection[int],
    statuses: Mapping[int, RankStatus],
    least_wait: float = 0.0,
    waited: float = math.inf,
) -> Diagnosis:
    """Follows the ranks that are `absent` from a call to the ends of their chains of waits.

    A rank that has waited for less than `least_wait` seconds is running, and so ends its chain. So
    does one whose call had failed before the ranks that ask, who have `waited`, came to theirs.
    """
    waits = {
        rank: wait
        for rank, status in statuses.items()
        if not status.is_gone
        and (wait := status.wait)
        and wait.seconds >= least_wait
        and wait.failed <= waited
    }
    posted = posted_calls(filter(None, (status.wait for status in statuses.values())))
    blockers: dict[object, list[int]] = {}  # by the kind of wait, which thousands may share
    victims: dict[int, list[int]] = {}
    queue, seen = list(absent), set(absent)
    for rank in queue:  # it grows
        if (wait := waits.get(rank)) is None:
            continue
        if (key := _kind(wait)) not in blockers:
            call = wait.numbering, wait.sequence
            counts = {r: statuses[r].calls_made(*call) for r in wait.needs if r in statuses}
            found = holding_up(wait.number, counts, statuses, posted[wait.call])
            blockers[key] = [r for r in found if r == wait.root] or found
            queue += [each for each in blockers[key] if each not in seen]
            seen.update(blockers[key])
        if blockers[key]:
            victims[rank] = blockers[key]
        if wait.root is not None and blockers[key] != [wait.root]:
            waits[rank] = wait._replace(certainty=min(wait.certainty, Certainty.BLOCKED))
    ends = sorted(seen - victims.keys())

    for certainty in reversed(Certainty):
        firm = {r: victims[r] for r in victims if waits[r].certainty >= certainty}
        # A cycle that may yet open is no cause while some rank is late of its own accord.
        if (certainty is Certainty.CERTAIN or not ends) and (cycle := _cycle(firm, waits)):
            calls = {waits[rank].call for rank in cycle}
            deadlock = {r: wait for r, wait in sorted(waits.items()) if wait.call in calls}
            return Diagnosis(_minority(deadlock), victims, deadlock, certainty)
    return Diagnosis(ends, victims, {})


def _kind(wait: Wait) -> object:
    return wait.call, wait.needs, wait.root


def _cycle(blockers: Mapping[int, Iterable[int]], waits: Mapping[int, Wait]) -> set[int]:
    """The ranks that both wait for such a rank and are waited for by one."""
    sides = ranks_by_value({rank: _kind(waits[rank]) for rank in blockers})
    edges = [(set(ranks), set(blockers[ranks[0]])) for ranks in sides.values()]
    ranks: set[int] = set(blockers)
    while True:
        live = [(waiting, awaited) for waiting, awaited in edges if waiting & ranks]
        waiting = set().union(*(each for each, awaited in live if awaited & ranks))
        kept = ranks & waiting & set().union(*(awaited for _, awaited in live))
        if kept == ranks:
            return ranks
        ranks = kept


def _minority(deadlock: Mapping[int, Wait]) -> list[int]:
    """All but the ranks of the call that most are in; on a tie, all."""
    sides = ranks_by_value({rank: wait.call for rank, wait in deadlock.items()}).values()
    largest, second = sorted(sides, key=len, reverse=True)[:2]
    return sorted(deadlock.keys() - (largest if len(largest) > len(second) else ()))
