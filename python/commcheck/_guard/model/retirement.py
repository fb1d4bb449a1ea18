"""Bounds the journal of a job that makes and destroys many groups.

A rank that has forgotten a group must not seem to have made no call in it, so it says which
groups it may have forgotten. That takes a few bytes, since groups are numbered as they are made.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from commcheck import _torch
from commcheck._guard.model.journal import CallSequence, Journal

KEPT_GROUPS = 64  # freed ones, about whose last calls a slower rank may still ask


class Forgotten(NamedTuple):
    latest: Mapping[str, int]  # the highest number in each series
    exceptions: Sequence[str]  # the groups up to there that are still known


class Retirement:
    def __init__(self, journal: Journal) -> None:
        self.freed: collections.deque[str] = collections.deque()  # any thread may add a group
        self.forgotten = Forgotten({}, ())
        self._journal = journal

    def forget_oldest(self) -> list[CallSequence]:
        """Returns the sequences that have left the journal."""
        if len(self.freed) <= KEPT_GROUPS:
            return []
        live = _live_groups()
        oldest = {self.freed.popleft() for _ in range(len(self.freed) - KEPT_GROUPS)} - live
        latest = dict(self.forgotten.latest)
        for series, number in map(_position, oldest):
            latest[series] = max(number, latest.get(series, 0))
        sequences = [s for s in self._journal.sequences.copy().values() if s.collectives.backend]
        known = (live | set(map(_group_of, sequences))) - oldest
        self.forgotten = Forgotten(latest, [each for each in known if _is_within(latest, each)])
        leaving = [each for each in sequences if _group_of(each) in oldest]
        for sequence in leaving:
            sequence.collectives.unchecked = "its group is gone"
            sequence.ledger = None
            del self._journal.sequences[sequence.name]
            self._journal.forget(sequence)
        return leaving


def has_forgotten(packed: Sequence[Any], collectives: CallSequence) -> bool:
    """`packed` is another rank's `Forgotten`."""
    (latest, exceptions), group = Forgotten(*packed), _group_of(collectives)
    return bool(collectives.backend) and _is_within(latest, group) and group not in exceptions


def _live_groups() -> set[str]:
    keys = set()
    for group in _torch.live_groups():
        with contextlib.suppress(LookupError, ValueError, RuntimeError):  # it is being destroyed
            keys.add(_torch.group_key(group))
    return keys


def _group_of(sequence: CallSequence) -> str:
    return sequence.name.partition("/")[0]


def _position(group: str) -> tuple[str, int]:
    """Of a `group_key`. Groups with salted names are numbered among those of the same ranks."""
    name, _, ranks = group.partition("-")
    return ("", int(name)) if name.isdecimal() else (ranks, int(name.removeprefix("split")))


def _is_within(latest: Mapping[str, int], group: str) -> bool:
    series, number = _position(group)
    return number <= latest.get(series, -1)
