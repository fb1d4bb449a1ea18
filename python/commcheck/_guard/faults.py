"""Sees to it that a fault reaches the program, or else the log and the exit status."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from commcheck import _clock, _hooks
from commcheck._agreement.verdict import Verdict, unpack_verdict
from commcheck._errors import CommCheckError
from commcheck._guard.journal import Stream
from commcheck._native import guard as native
from commcheck._native.guard import Entry
from commcheck._torch_kernels import forget_routes

# For the main thread to come to a collective and raise.
_GRACE = 3.0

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


class Faults:
    def __init__(self, rank: int) -> None:
        self.latest: Fault | None = None
        self.undelivered: Fault | None = None  # not yet raised on the main thread
        self._rank = rank
        self._since = 0.0
        self._logged: Fault | None = None
        self._lock = threading.Lock()

    def note(self, fault: Fault, stream: Stream, entry: Entry | None) -> None:
        with self._lock:
            if stream.calls.fault is not None or (entry and entry.fault):
                return
            if not (fault.usable and entry and entry.held):
                self._since = _clock.now()
                self.undelivered = stream.calls.fault = fault
            if entry:
                entry.fault, entry.settled = fault, True
            self.latest = fault
        forget_routes()  # they do not look for faults

    def check(self, stream: Stream, entry: Entry | None = None) -> None:
        """Raises a fault that concerns the calling thread."""
        if fault := (entry and entry.fault) or stream.calls.fault or self.undelivered:
            if entry:  # A call that has raised is not at fault a second time, however it ends.
                entry.fault, entry.settled = fault, True
            self.deliver(fault)

    def deliver(self, fault: Fault) -> NoReturn:
        if threading.current_thread() is not threading.main_thread():
            self.log(fault)
            fail_at_exit()
        elif self.undelivered is fault:
            self.undelivered = None
        raise fault.error()

    def log(self, fault: Fault) -> None:
        """Not through `logging`, which a program may have silenced."""
        if self._logged != fault:
            self._logged = fault
            error = fault.error()
            text = f"commcheck guard on rank {self._rank}: {type(error).__name__}: {error}\n"
            with contextlib.suppress(OSError):
                os.write(2, text.encode(errors="backslashreplace"))

    def enforce(self, interrupt: Callable[[], None]) -> None:
        """Ends a process that makes no further call, or is blocked in spite of `interrupt`."""
        if (fault := self.undelivered) is None:
            return
        if _clock.now() > self._since + _GRACE:
            self.log(fault)
            _exit_with_failure()
        if _clock.now() > self._since + _GRACE / 2:
            interrupt()

    def close(self) -> None:
        if fault := self.undelivered:
            self.log(fault)
            fail_at_exit()


def fail_at_exit() -> None:
    global _failed
    if _failed != os.getpid():
        _failed = os.getpid()
        native.fail_at_exit()
        _hooks.before_bare_exit.append(_exit_if_failed)


def cover_forked_exit() -> None:
    """Forked children of multiprocessing end without the C library's exit handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _exit_if_failed, exitpriority=-200)


def _exit_if_failed() -> None:
    if _failed == os.getpid() and sys.exc_info()[1] is None:
        _exit_with_failure()


def _exit_with_failure() -> NoReturn:
    try:
        # On a thread, because a blocked one may hold a stream's lock.
        flusher = threading.Thread(target=lambda: (sys.stdout.flush(), sys.stderr.flush()))
        flusher.start()
        flusher.join(1.0)
    finally:
        os._exit(1)
