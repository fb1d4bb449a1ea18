"""Sees to it that a fault reaches the program, or else the log and the exit status."""

from __future__ import annotations

import dataclasses
import sys
import threading
from collections.abc import Collection
from typing import NoReturn

from commcheck._base import clock, fail_at_exit, log, name_exception, on_main_thread
from commcheck._guard.model.fault import GroupFault
from commcheck._guard.model.journal import CallSequence, Kind
from commcheck._native.guard import Entry, State
from commcheck._protocol import DAMAGE, MISMATCH, MISSING
from commcheck._status import error_output, findings
from commcheck._torch.interception import forget_routes


@dataclasses.dataclass(eq=False)
class LastingFault:
    """A fault that has made a sequence of calls unusable on this rank."""

    fault: GroupFault
    sequence: CallSequence
    entry: Entry | None  # if this rank has made the call
    since: float
    raised: bool = False  # on any thread
    raised_in_call: bool = False

    def may_have_misled(self, rank: int) -> bool:
        """Whether the program may have got a wrong value from the call."""
        entry = self.entry
        if entry is None or entry.error or self.raised_in_call:
            return False
        passed = entry.state is State.DONE or (entry.launched and entry.state is State.UNSEEN)
        sent = entry.sequence.calls.kind is Kind.MESSAGES and entry.ranks[1] == rank
        return passed and not sent and self.fault.verdict.kind in (MISMATCH, DAMAGE)


class FaultDelivery:
    def __init__(self, rank: int) -> None:
        self.latest: GroupFault | None = None
        self.lasting: list[LastingFault] = []
        self.expected = ""  # the text of a fault by which a thread merely learns of a peer's end
        self._last_news = 0.0  # when a fault was last noted or raised
        self._has_misled = False  # by a fault that is forgotten
        self._rank = rank
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    @property
    def undelivered(self) -> GroupFault | None:
        """A disagreement that the program has not heard of. A call on any group raises it.

        An absence concerns only its own group: the others may be what the program recovers with.
        """
        unheard = (each.fault for each in self.lasting if not each.raised)
        return next((fault for fault in unheard if fault.verdict.kind != MISSING), None)

    def note(self, fault: GroupFault, sequence: CallSequence, entry: Entry | None) -> None:
        with self._lock:
            if sequence.calls.fault is not None or (entry and entry.fault):
                return
            if not (fault.usable and entry and entry.held):
                self.lasting.append(LastingFault(fault, sequence.calls, entry, clock.now()))
                sequence.calls.fault = fault
            if entry:
                entry.fault, entry.settled = fault, True
            self.latest, self._last_news = fault, clock.now()
        self._record(fault)
        forget_routes()  # they do not look for faults

    def tell(self, sequence: str, last_call: float) -> tuple[GroupFault | None, bool]:
        """The fault that may explain a peer's call in `sequence`, and whether it is in the past.

        It is if it is another group's, and this rank has gone on to the call begun at `last_call`.
        """
        group = "/".join(sequence.split("/")[:2])
        related = [each for each in self.lasting if each.sequence.collectives.name == group]
        if lasting := [each for each in related if each.sequence.name == sequence] or related:
            return lasting[-1].fault, False
        return self.latest, last_call > self._last_news

    def forget(self, sequences: Collection[CallSequence]) -> None:
        """Their groups are gone. A disagreement stays until a call has raised it."""
        unheard = self.undelivered
        with self._lock:
            past = [e for e in self.lasting if e.sequence in sequences and e.fault is not unheard]
            self.lasting = [each for each in self.lasting if each not in past]
        self._settle(past)

    def check(
        self, sequence: CallSequence, entry: Entry | None = None, cause: Exception | None = None
    ) -> None:
        """Raises a fault that concerns the calling thread. `cause` is the backend's own error."""
        if self.latest is None:
            return
        fault = (entry and entry.fault) or sequence.calls.fault
        if fault := fault or (self.undelivered if on_main_thread() else None):
            if entry:  # A call that has raised is not at fault a second time, however it ends.
                entry.fault, entry.settled = fault, True
            self.deliver(fault, entry, cause)

    def deliver(
        self, fault: GroupFault, entry: Entry | None = None, cause: Exception | None = None
    ) -> NoReturn:
        self._last_news = clock.now()
        for each in self.lasting:
            if each.fault is fault:
                each.raised = each.sequence.has_raised = True
                each.raised_in_call |= bool(entry and each.entry and entry.key == each.entry.key)
        error = fault.error()
        if cause is None:
            raise error
        # Programs tell the backend's errors apart by their text.
        error.args = (f"{error}\n  The backend raised {name_exception(cause)}",)
        raise error from cause

    def log(self, fault: GroupFault) -> str:
        """Not through `logging`, which a program may have silenced. Returns the text.

        Where another rank has logged the fault, one line is enough.
        """
        error = fault.error()
        whole = str(error)
        said = error_output.in_one_line(whole) if error_output.is_shown(whole) else whole
        text = f"commcheck guard on rank {self._rank}: {type(error).__name__}: {said}"
        if whole not in self._logged:
            self._logged = {whole} if len(self._logged) > 100 else self._logged | {whole}
            log.write(text)
            error_output.note_shown(whole)
        self._record(fault)
        return text

    def _record(self, fault: GroupFault) -> None:
        if fault.verdict.message != self.expected:
            findings.fault(fault.error(), fault.sequence.removesuffix("/digests"), fault.number)

    def _settle(self, faults: Collection[LastingFault]) -> None:
        for each in faults:
            if not each.raised:
                self.log(each.fault)
            self._has_misled |= each.may_have_misled(self._rank)

    def close(self) -> None:
        self._settle(self.lasting)
        if self._has_misled:
            if getattr(sys, "last_value", None) is None:
                text = "will not exit with status 0, because a wrong value may have been used"
                log.write(f"commcheck guard: rank {self._rank} {text}")
            fail_at_exit()
