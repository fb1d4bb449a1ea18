"""Sees to it that a fault reaches the program, or else the log and the exit status."""

from __future__ import annotations

import dataclasses
import os
import sys
import threading
from typing import Any, NamedTuple, NoReturn

from commcheck import _clock, _hooks, _log
from commcheck._agreement.verdict import DAMAGE, MISMATCH, MISSING, Verdict, unpack_verdict
from commcheck._errors import CommCheckError
from commcheck._guard.journal import Kind, Stream
from commcheck._native import host
from commcheck._native.guard import Entry, State
from commcheck._torch_kernels import forget_routes
from commcheck._wording import name_exception

_failed = 0  # the process whose status must not be 0


class Fault(NamedTuple):
    verdict: Verdict
    stream: str
    number: int
    usable: bool  # every rank is holding the call, so all can skip it

    def error(self) -> CommCheckError:
        error = self.verdict.error()
        error.group_usable = self.usable
        return error

    def pack(self) -> list[Any]:
        return [self.verdict.pack(), *self[1:]]


def unpack_fault(packed: Any) -> Fault | None:
    verdict = unpack_verdict(packed[0]) if packed else None
    return verdict and Fault(verdict, *packed[1:])


@dataclasses.dataclass
class Lasting:
    """A fault that has made a sequence of calls unusable on this rank."""

    fault: Fault
    stream: Stream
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
        sent = entry.stream.calls.kind is Kind.MESSAGES and entry.ranks[1] == rank
        return passed and not sent and self.fault.verdict.kind in (MISMATCH, DAMAGE)


class Faults:
    def __init__(self, rank: int) -> None:
        self.latest: Fault | None = None
        self.lasting: list[Lasting] = []
        self._rank = rank
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    @property
    def undelivered(self) -> Fault | None:
        """A disagreement that the program has not heard of. A call on any group raises it.

        An absence concerns only its own group: the others may be what the program recovers with.
        """
        unheard = (each.fault for each in self.lasting if not each.raised)
        return next((fault for fault in unheard if fault.verdict.kind != MISSING), None)

    def note(self, fault: Fault, stream: Stream, entry: Entry | None) -> None:
        with self._lock:
            if stream.calls.fault is not None or (entry and entry.fault):
                return
            if not (fault.usable and entry and entry.held):
                self.lasting.append(Lasting(fault, stream.calls, entry, _clock.now()))
                stream.calls.fault = fault
            if entry:
                entry.fault, entry.settled = fault, True
            self.latest = fault
        forget_routes()  # they do not look for faults

    def check(
        self, stream: Stream, entry: Entry | None = None, cause: Exception | None = None
    ) -> None:
        """Raises a fault that concerns the calling thread. `cause` is the backend's own error."""
        if self.latest is None:
            return
        fault = (entry and entry.fault) or stream.calls.fault
        if fault := fault or (self.undelivered if _is_main_thread() else None):
            if entry:  # A call that has raised is not at fault a second time, however it ends.
                entry.fault, entry.settled = fault, True
            self.deliver(fault, entry, cause)

    def deliver(
        self, fault: Fault, entry: Entry | None = None, cause: Exception | None = None
    ) -> NoReturn:
        for each in self.lasting:
            if each.fault is fault:
                each.raised = True
                each.raised_in_call |= bool(entry and each.entry and entry.key == each.entry.key)
        error = fault.error()
        if cause is None:
            raise error
        # Programs tell the backend's errors apart by their text.
        error.args = (f"{error}\n  The backend raised {name_exception(cause)}",)
        raise error from cause

    def log(self, fault: Fault) -> str:
        """Not through `logging`, which a program may have silenced. Returns the text."""
        error = fault.error()
        text = f"commcheck guard on rank {self._rank}: {type(error).__name__}: {error}"
        if text not in self._logged:
            self._logged = {text} if len(self._logged) > 100 else self._logged | {text}
            _log.write(text)
        return text

    def close(self) -> None:
        for each in self.lasting:
            if not each.raised:
                self.log(each.fault)
        if any(each.may_have_misled(self._rank) for each in self.lasting):
            if getattr(sys, "last_value", None) is None:
                text = "will not exit with status 0, because a wrong value may have been used"
                _log.write(f"commcheck guard: rank {self._rank} {text}")
            fail_at_exit()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def fail_at_exit() -> None:
    global _failed
    if _failed != os.getpid():
        _failed = os.getpid()
        host.fail_at_exit()
        _hooks.before_bare_exit.append(_exit_if_failed)


def cover_forked_exit() -> None:
    """Forked children of multiprocessing end without the C library's exit handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _exit_if_failed, exitpriority=-200)


def _exit_if_failed() -> None:
    if _failed == os.getpid() and sys.exc_info()[1] is None:
        exit_with_failure()


def exit_with_failure() -> NoReturn:
    try:
        # On a thread, because a blocked one may hold a stream's lock.
        flusher = threading.Thread(target=lambda: (sys.stdout.flush(), sys.stderr.flush()))
        flusher.start()
        flusher.join(1.0)
    finally:
        os._exit(1)
