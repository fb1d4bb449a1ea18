"""What the guard cannot vouch for. There it stands down, and says so once."""

from __future__ import annotations

import collections
import contextlib
import traceback
from collections.abc import Mapping
from typing import Any

from commcheck._base import CommCheckError, log, name_ranks, stacks
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.model.journal import CallSequence, Journal
from commcheck._guard.model.modes import modes
from commcheck._guard.model.retirement import Retirement, has_forgotten
from commcheck._guard.model.sites import is_users
from commcheck._native.guard import Entry
from commcheck._status import findings, first_rank
from commcheck._store import StoreLost
from commcheck._torch.interception import forget_routes

_BYPASSED = "only some ranks make calls on the backend object, which the guard cannot count"
_FORGOTTEN = "another rank has destroyed it long ago"
_APART = "the ranks started their guards at different points of the program"


class Coverage:
    def __init__(self, journal: Journal, shared: SharedState, started_late: bool) -> None:
        self.off = ""  # why nothing is checked any more
        self.loose_receiver = False  # whether this rank has received a message without a record
        self.ran_ahead = False  # whether it has finished a call before all guards had started
        self.retirement = Retirement(journal)
        self._started_late = started_late  # after init_process_group
        self._journal = journal
        self._shared = shared
        self._notices: collections.deque[tuple[str, str]] = collections.deque()  # topics and texts

    def stand_down(self, collectives: CallSequence, reason: str) -> None:
        """For one backend of one group. It never waits."""
        if not collectives.unchecked:
            collectives.unchecked = reason
            forget_routes()
            group = (
                f"the group of {name_ranks(collectives.ranks)}"
                if collectives.backend
                else collectives.name
            )
            self._notices.append((collectives.name, f"no longer checks {group}: {reason}"))

    def contain(self, error: Exception) -> bool:
        """Stands down and returns True if `error` is a failure of the guard's own."""
        # A signal handler raises in whatever code it interrupts.
        files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, CommCheckError) or any(map(_is_programs, files)):
            return False
        if not self.off:
            self.off = f"the guard of rank {self._shared.watcher.rank} has failed"
            forget_routes()
            log.warn(f"commcheck guard: stands down, and the job runs on: {self.off}", error)
            findings.note("unchecked", f"the guard stands down: {self.off}")
        return True

    def log_notices(self) -> None:
        while self._notices:
            topic, text = self._notices.popleft()
            with contextlib.suppress(StoreLost):
                if not self._shared.is_first(f"unchecked/{topic}"):
                    continue
            first_rank.warn(self._shared.watcher, f"commcheck guard: {text}")
            findings.note("unchecked", f"the guard {text}")

    def has_exact_counts(self) -> bool:
        sequences = self._journal.sequences.copy().values()
        return not (
            self.loose_receiver or self.ran_ahead or any(each.bypassed for each in sequences)
        )

    def account(self) -> dict[str, Any]:
        sequences = self._journal.sequences.copy().values()
        return {
            "off": self.off,
            "data": modes.data,
            "unchecked": {
                collectives.name: collectives.unchecked
                for collectives in sequences
                if collectives.unchecked
            },
            "bypassed": {
                collectives.name: collectives.bypassed
                for collectives in sequences
                if collectives.bypassed
            },
            "forgotten": self.retirement.forgotten,
            "loose": self.loose_receiver,
            "ran_ahead": self.ran_ahead,
            "started_late": self._started_late,
        }

    def stand_down_if_apart(
        self, collectives: CallSequence, accounts: Mapping[int, dict[str, Any]]
    ) -> bool:
        """Stands down if the ranks' accounts show that their counts cannot be compared."""
        ahead, late = (
            {rank for rank, each in accounts.items() if each[fact]}
            for fact in ("ran_ahead", "started_late")
        )
        if off := next((each["off"] for each in accounts.values() if each["off"]), ""):
            self.off = off  # that rank has said so
            forget_routes()
        elif ahead and late - ahead:
            self.off = _APART
            forget_routes()
            self._notices.append(("", f"stands down: {_APART}"))
        elif len({each["bypassed"].get(collectives.name, 0) for each in accounts.values()}) > 1:
            self.stand_down(collectives, _BYPASSED)
        for each in accounts.values():
            if reason := each["unchecked"].get(collectives.name):
                self.stand_down(collectives, reason)
            elif has_forgotten(each["forgotten"], collectives):
                self.stand_down(collectives, _FORGOTTEN)
        return bool(self.off or collectives.unchecked)

    def lacks_digests(self, entry: Entry, accounts: Mapping[int, dict[str, Any]]) -> bool:
        """Leaves data mode if a rank has made the call of these digests without it."""
        calls = entry.sequence.calls.name
        made = (
            rank for rank, each in accounts.items() if each["count"].get(calls, 0) >= entry.number
        )
        if without := [rank for rank in made if not accounts[rank]["data"]]:
            modes.data = False
            forget_routes()
            reason = f"data mode is off on {name_ranks(without)}"
            self._notices.append(("data", f"no longer checks payloads: {reason}"))
        return bool(without)


def _is_programs(filename: str) -> bool:
    installed = "-packages/" in filename and not filename.startswith(stacks.PACKAGE)
    return is_users[filename] or (installed and not _is_dependency(filename))


def _is_dependency(filename: str) -> bool:
    return filename.rpartition("-packages/")[2].startswith(("torch/", "numpy/"))
