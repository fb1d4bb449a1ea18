"""What the members of a group say about one call, and which of them are missing from it."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from commcheck._base import (
    Deadline,
    clock,
    message,
    name_ranks,
    ranks_by_value,
    table,
    table_of,
    timings,
)
from commcheck._guard.model.journal import title
from commcheck._native.guard import Entry, State
from commcheck._protocol import Verdict
from commcheck._status import (
    Diagnosis,
    RankStatus,
    Stall,
    diagnosis,
    least_wait,
    polling,
    write_report,
)

if TYPE_CHECKING:
    from commcheck._guard.compare.shared_state import SharedState

_UNGUARDED = "unknown: it has no guard"
_SLOW = "unknown: it has made the call, but has not answered in time"
_TIMED_OUT = re.compile(r"timed out", re.I)


class CallSnapshot:
    """`accounts` has this rank's too. A rank without one is silent, dead or has no guard."""

    def __init__(
        self,
        shared: SharedState,
        entry: Entry,
        statuses: Mapping[int, RankStatus],
        accounts: Mapping[int, dict[str, Any]],
    ) -> None:
        self.entry = entry
        self.statuses = statuses
        self.accounts = accounts
        self.waited = clock.now() - entry.started
        self._shared = shared
        name = entry.sequence.name
        self.counts = {rank: each["count"].get(name, 0) for rank, each in accounts.items()}
        self.gone = {rank for rank, status in statuses.items() if status.is_gone}
        self.records: dict[int, dict[int, dict[str, Any]]] = {}  # by number and rank
        for rank, account in accounts.items():
            for record in account["records"]:
                # A call that its backend has refused does not count while the rank may try again.
                refused = record["error"] and not record["launched"]
                retried = refused and record["number"] > self.counts[rank] and rank not in self.gone
                if record["sequence"] == name and not retried:
                    self.records.setdefault(record["number"], {})[rank] = record
        self._posted: dict[int, bool] = {}  # as the ledgers of the hosts that have answered say
        for account in accounts.values():
            for rank, is_there in account["posted"]:
                self._posted[rank] = is_there or self._posted.get(rank, False)
        unconfirmed = [rank for rank in entry.ranks if self.counts.get(rank, 0) < entry.number]
        self.slow = {  # they have made the call, but have not answered
            rank
            for rank in statuses.keys() & unconfirmed
            if diagnosis.is_merely_slow(statuses[rank], self._posted.get(rank, False))
        }
        self.missing = [rank for rank in unconfirmed if rank not in self.slow]

    def holding_up(self) -> list[int]:
        """The ranks that keep the call from finishing, as far as that can be known."""
        entry, state = self.entry, self.entry.state
        if state is State.UNSEEN:  # It may have finished, so silence shows nothing.
            return [rank for rank in self.missing if rank in self.counts]
        if state not in (State.PENDING, State.CUT_OFF):
            return []
        counts = {rank: self.counts.get(rank) for rank in self.missing}
        absent = diagnosis.holding_up(entry.number, counts, self.statuses, self._posted)
        # The first rank to time out closes its connections.
        errors = [entry.error, *(r["error"] for r in self.records.get(entry.number, {}).values())]
        if state is State.PENDING or (absent and any(_TIMED_OUT.search(e or "") for e in errors)):
            return absent
        # A connection has closed.
        gone = [rank for rank in entry.ranks if rank in self.gone]
        lost = [rank for rank in self.silent() if self.statuses[rank].who]
        return [rank for rank in gone if rank in self.missing] or lost or absent or gone

    def departed(self) -> list[int]:
        """The ranks whose last words show that they have ended without making the call."""
        return [
            r for r in self.missing if r in self.gone and r in self.counts and not self._loose(r)
        ]

    def silent(self) -> list[int]:
        """The ranks that may or may not have made the call."""
        return [rank for rank in self.missing if not self.statuses[rank].answer]

    def are_waiting(self) -> list[int]:
        """The missing ranks that have been in another call for some time."""
        waits = {rank: self.statuses[rank].wait for rank in self.missing if rank not in self.gone}
        return [r for r, w in waits.items() if w and w.seconds >= least_wait(self.waited)]

    def has_loose_receiver(self) -> bool:
        return any(map(self._loose, self.missing))

    @functools.cached_property
    def chain(self) -> dict[int, RankStatus]:
        """`statuses`, and those of the ranks that the missing ones wait for."""
        if self._shared.trouble:
            return dict(self.statuses)
        watcher, until = self._shared.watcher, Deadline(timings.answer / 2)
        met = bool(self._shared.run)
        return polling.follow_waits(watcher, self.missing, self.statuses, self.waited, until, met)

    def diagnose(self) -> Diagnosis:
        return diagnosis.diagnose(
            self.holding_up(), self.chain, least_wait(self.waited), self.waited
        )

    def report(self, absent: Collection[int], fate: str = "") -> Verdict:
        """`fate` replaces what was seen of them."""
        entry, statuses = self.entry, dict(self.chain)
        for rank in self.missing:
            status = statuses[rank] = statuses[rank]._replace(joined=True)
            if fate and rank in absent:
                statuses[rank] = status._replace(exit_reason=fate)
            elif rank not in self.counts and (
                status.answer or not (status.who or self._shared.run)
            ):
                statuses[rank] = status._replace(exit_reason=_UNGUARDED, answer={})
        present = self.records.get(entry.number, {})
        roll = {rank: record["site"] for rank, record in present.items()}
        for rank in self.slow:
            statuses[rank] = statuses[rank]._replace(exit_reason=_SLOW)
        suspects = list(dict.fromkeys([*absent, *self.missing, *sorted(self.slow)]))
        stall = Stall(title(entry), self.waited, roll, suspects, holding_up=absent)
        return self._with_last_pairing(write_report(stall, statuses))

    def with_history(self, verdict: Verdict) -> Verdict:
        return with_history(verdict, self.accounts)

    def _loose(self, rank: int) -> bool:
        is_message = self.entry.sequence.collectives is not self.entry.sequence
        return is_message and bool(self.accounts.get(rank, {}).get("loose"))

    def _with_last_pairing(self, verdict: Verdict) -> Verdict:
        """Equal calls from different lines are legal, but may be why a rank failed right there."""
        for rank in self.departed():
            records = self.records.get(self.counts[rank], {})
            sites = {each: record["site"] for each, record in records.items()}
            line = sites.get(rank, "?").partition(" ")[0]
            others = [each for each, site in sites.items() if site != sites.get(rank)]
            if others and self.statuses[rank].exit_reason.endswith(f" at {line}"):
                call = f"{records[rank]['fields']['call']} (call {self.counts[rank]})"
                headline, *lines = verdict.message.split("\n")
                headline += f", which failed after {call} had paired different lines"
                cause = (
                    f"  It may have read data that {name_ranks(others)} sent for something else:"
                )
                pairing = table_of({each: f"{call} at {site}" for each, site in sites.items()}, 4)
                return verdict._replace(message=message(headline, [*lines, cause, *pairing]))
        return verdict


def with_history(verdict: Verdict, accounts: Mapping[int, Mapping[str, Any]]) -> Verdict:
    stories = {rank: "\nafter ".join(reversed(each["recent"])) for rank, each in accounts.items()}
    rows = [(ranks, story or "none") for story, ranks in ranks_by_value(stories).items()]
    history = table(sorted(rows, key=lambda row: row[0][0] not in verdict.ranks), 4)
    headline, *lines = verdict.message.split("\n")
    return verdict._replace(message=message(headline, [*lines, "  Last collectives:", *history]))
