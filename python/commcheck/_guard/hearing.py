"""What the members of a group say about one call, and which of them are missing from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from commcheck import _clock
from commcheck._agreement import inquiry
from commcheck._agreement.process import DEAD
from commcheck._agreement.verdict import Verdict
from commcheck._guard.journal import title
from commcheck._native.guard import Entry, State
from commcheck._wording import group_ranks, message, table


class Hearing:
    """`accounts` has this rank's too. A rank without one is silent, dead or has no guard."""

    def __init__(
        self,
        entry: Entry,
        sightings: Mapping[int, inquiry.Sighting],
        accounts: Mapping[int, dict[str, Any]],
    ) -> None:
        self.entry = entry
        self.sightings = sightings
        self.accounts = accounts
        name = entry.stream.name
        self.counts = {rank: each["counts"].get(name, 0) for rank, each in accounts.items()}
        self.records: dict[int, dict[int, dict[str, Any]]] = {}  # by number and rank
        for rank, account in accounts.items():
            for record in account["records"]:
                if record["stream"] == name:
                    self.records.setdefault(record["number"], {})[rank] = record
        self.missing = [rank for rank in entry.ranks if self.counts.get(rank, 0) < entry.number]

    def gone(self) -> dict[int, str]:
        """The ranks that have ended, with their farewells."""
        return {
            rank: sighting.farewell
            for rank, sighting in self.sightings.items()
            if sighting.farewell or sighting.state == DEAD
        }

    def holding_up(self) -> list[int]:
        """The ranks that are known to keep the call from finishing."""
        state = self.entry.state
        if state is State.CUT_OFF:
            return self.missing or [rank for rank in self.gone() if rank in self.entry.ranks]
        if state is State.PENDING:
            return self.missing
        # A rank that cannot speak for itself may have made the call.
        return [rank for rank in self.missing if rank in self.counts and state is State.UNSEEN]

    def silent(self) -> list[int]:
        """The ranks that may keep the call from finishing, where its end is unseen."""
        unseen = self.entry.state is State.UNSEEN
        return [rank for rank in self.missing if unseen and rank not in self.counts]

    def blocked(self) -> list[object]:
        """The calls in which missing ranks are stuck."""
        accounts = [self.accounts[rank] for rank in self.missing if rank in self.accounts]
        return [account["block"] for account in accounts if account["block"]]

    def report(self, absent: list[int], fate: str = "") -> Verdict:
        """`fate` replaces what was seen of them."""
        entry = self.entry
        sightings = {rank: self._sighting(rank) for rank in absent}
        if fate:
            sightings = {rank: each._replace(farewell=fate) for rank, each in sightings.items()}
        gone = {rank: farewell for rank, farewell in self.gone().items() if rank in absent}
        present = self.records.get(entry.number, {})
        roll = {rank: record["site"] for rank, record in present.items()}
        waited = _clock.now() - entry.started
        return inquiry.write_report(title(entry), 0, waited, roll, gone, sightings, {})

    def with_history(self, verdict: Verdict) -> Verdict:
        return with_history(verdict, {r: each["recent"] for r, each in self.accounts.items()})

    def _sighting(self, rank: int) -> inquiry.Sighting:
        sighting = self.sightings[rank]._replace(joined=True)
        if not sighting.answer:
            return sighting
        last = self.accounts[rank]["finished"] if rank in self.accounts else ""
        return sighting._replace(answer={**sighting.answer, "last": last})


def with_history(verdict: Verdict, recent: Mapping[int, Sequence[str]]) -> Verdict:
    stories = {rank: "\nafter ".join(reversed(calls)) for rank, calls in recent.items()}
    rows = [(ranks, story or "none") for story, ranks in group_ranks(stories).items()]
    history = table(sorted(rows, key=lambda row: row[0][0] not in verdict.ranks), 4)
    headline, *lines = verdict.message.split("\n")
    return verdict._replace(message=message(headline, [*lines, "  Last collectives:", *history]))
