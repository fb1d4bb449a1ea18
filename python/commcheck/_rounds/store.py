"""Rounds in the store: each party appends a line, and the last one writes the verdict for all.

A round costs each party four requests. Its one decision point is the compare-and-set on the
verdict's key, which a party that gives up may win as well.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from commcheck._protocol import Verdict, seal, unpack_verdict, unseal
from commcheck._store import Connection

Decide: TypeAlias = Callable[[dict[int, Any]], Verdict]  # damaged entries are absent


class StoreRounds:
    """Methods that return a verdict return None if it is unreadable even on a second try."""

    def __init__(self, prefix: str, parties: int, one_count: bool = False) -> None:
        """With `one_count`, later rounds count on from the first, so none may be skipped."""
        self.prefix = prefix
        self.parties = parties
        self._one_count = one_count

    def take_part(
        self,
        store: Connection,
        number: int,
        own: Mapping[int, object],
        decide: Decide,
        posted: threading.Event | None = None,
    ) -> Verdict | None:
        """`own` has the entry of each party that this rank posts for."""
        log, key = self._log(number), self._verdict(number)
        store.append(log, b"\n\n".join(seal(line, log) for line in own.items()))
        counter, rounds = (1, number) if self._one_count else (number, 1)
        awaited = rounds * self.parties - store.add(self._arrivals(counter), len(own))
        if posted is not None:
            posted.set()
        if awaited == self.parties - 1 and number > 2:
            # The first to come has time to spare, and all are past this round.
            self.remove(store, [number - 2])
        if awaited > 0:
            return _read(store, key, store.wait(key))
        entries = self.entries(store, number)
        if len(entries) < self.parties:
            entries = self.entries(store, number)  # the damage may have been on the way back
        return self.propose(store, number, decide(entries))

    def give_up(
        self, store: Connection, number: int, decide: Decide, closure: Verdict
    ) -> Verdict | None:
        """Closes the round, unless all have posted: then this decides it for the last one."""
        if verdict := self.verdict(store, number):
            return verdict
        entries = self.entries(store, number)
        complete = len(entries) == self.parties
        return self.propose(store, number, decide(entries) if complete else closure)

    def propose(self, store: Connection, number: int, verdict: Verdict) -> Verdict | None:
        return propose_verdict(store, self._verdict(number), verdict)

    def verdict(self, store: Connection, number: int) -> Verdict | None:
        key = self._verdict(number)
        return _read(store, key, store.peek(key)) if store.has(key) else None

    def entries(self, store: Connection, number: int) -> dict[int, Any]:
        log = self._log(number)
        entries = {}
        for line in filter(None, store.peek(log).split(b"\n")):
            match unseal(line, log):
                case [int(party), entry] if 0 <= party < self.parties:
                    entries[party] = entry
        return entries

    def punctual(self, store: Connection, number: int) -> dict[int, Any]:
        """The entries of a round that did not complete. If it has all by now, the last was late."""
        return dict(list(self.entries(store, number).items())[: self.parties - 1])

    def remove(self, store: Connection, numbers: Iterable[int]) -> None:
        for number in numbers:
            for key in (self._log(number), self._arrivals(number), self._verdict(number)):
                store.delete(key)

    def _arrivals(self, number: int) -> str:
        """Every release counts a group's first round under this key."""
        return f"{self.prefix}/arrivals" if number == 1 else f"{self.prefix}/{number}/arrivals"

    def _log(self, number: int) -> str:
        return f"{self.prefix}/{number}/log"

    def _verdict(self, number: int) -> str:
        return f"{self.prefix}/{number}/verdict"


def propose_verdict(store: Connection, key: str, verdict: Verdict) -> Verdict | None:
    return _read(store, key, store.propose(key, seal(verdict.pack(), key)))


def await_verdict(store: Connection, key: str) -> Verdict | None:
    return _read(store, key, store.wait(key))


def _read(store: Connection, key: str, value: bytes) -> Verdict | None:
    return unpack_verdict(unseal(value, key) or unseal(store.peek(key), key))
