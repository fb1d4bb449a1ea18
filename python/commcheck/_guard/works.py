"""Follows Gloo's unfinished works, so that the guard knows who waits, and can end the wait."""

from __future__ import annotations

import contextlib
import ctypes
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from commcheck import _clock
from commcheck._guard.deadlocks import Waits
from commcheck._guard.journal import Journal, Kind
from commcheck._native import guard as native
from commcheck._native.guard import Entry, Followed, State
from commcheck._torch_dispatch import break_connections, plain_wait
from commcheck._wording import name_exception

_SLICE = timedelta(seconds=0.1)
_HANDOVER = 1.0
_SLICE_OVER = "Operation timed out!"
_CUT_OFF = re.compile(r"timed? ?out|connection|socket|(read|write) error|broken pipe", re.I)


class Works(native.Works):
    def __init__(self, journal: Journal, rank: int) -> None:
        super().__init__(plain_wait, _SLICE)
        self.waits = Waits(rank, self.followed)
        self._journal = journal

    def wait(self, followed: Followed, check: Callable[[Entry], None], *limit: Any) -> bool:
        """Waits as `Work.wait` does. `check` raises the guard's errors."""
        entry = followed.entry
        if entry.state is State.IDLE:
            entry.state, entry.started = State.PENDING, _clock.now()
            entry.timeout = float("inf") if limit else None  # the program expects it to expire
            self._journal.refresh(entry)
        elif entry.state is State.UNSEEN:
            entry.state = State.PENDING
        with contextlib.nullcontext() if limit else self.waits.awaiting(entry):
            finished = self._wait_in_slices(followed, check, limit)
        entry.state = State.DONE
        if self.followed.pop(id(followed.work), None) and followed.then:
            followed.then()
        return finished

    def review(self) -> None:
        """Learns the fate of works that are waited for in C++, or never, and lets go of them."""
        for key, followed in self.followed.copy().items():
            if followed.opaque:
                if _is_dropped(followed):
                    self.followed.pop(key, None)
            elif followed.work.is_completed():
                try:
                    plain_wait(followed.work)
                    followed.entry.state = State.DONE
                except RuntimeError as error:
                    note_error(followed.entry, error, self._journal)
                if _is_dropped(followed) or not (followed.then or followed.entry.error):
                    self.followed.pop(key, None)

    def abandon(self) -> None:
        """Gloo's destructor waits for a stuck work, so after a fault its group is never freed."""
        for followed in self.followed.copy().values():
            stuck = not followed.opaque and not followed.work.is_completed()
            faulty = followed.entry.fault or followed.entry.stream.fault
            if stuck and faulty and not followed.abandoned:
                followed.abandoned = True  # it stays followed, so that a later wait gets the fault
                ctypes.pythonapi.Py_IncRef(ctypes.py_object((followed.work, followed.group())))

    def interrupt(self) -> None:
        """Ends a wait of the main thread that cannot be sliced, at the price of its group."""
        if current := self.waits.current:
            for followed in self.followed.copy().values():
                awaited = followed.opaque and followed.entry.key == current[0].key
                if awaited and (group := followed.group()) is not None:
                    break_connections(group)

    def _wait_in_slices(
        self, followed: Followed, check: Callable[[Entry], None], limit: tuple[Any, ...]
    ) -> bool:
        while True:
            try:
                return plain_wait(
                    followed.work, *(limit if limit or followed.opaque else (_SLICE,))
                )
            except RuntimeError as error:
                if followed.opaque or _SLICE_OVER not in str(error):
                    self._fail(followed, error)
                    raise
                if limit:
                    raise
            check(followed.entry)

    def _fail(self, followed: Followed, error: RuntimeError) -> None:
        self.followed.pop(id(followed.work), None)
        note_error(followed.entry, error, self._journal)


def note_error(entry: Entry, error: Exception, journal: Journal) -> None:
    if entry.error:
        return
    entry.error = name_exception(error)
    expected = entry.timeout == float("inf")
    entry.state = State.CUT_OFF if _CUT_OFF.search(str(error)) and not expected else State.DONE
    entry.settled = entry.fault is not None or (expected and entry.stream.kind is Kind.MESSAGES)
    journal.refresh(entry)


def _is_dropped(followed: Followed) -> bool:
    """Whether the program has let go of the work. Just after the launch, only C++ has it."""
    return sys.getrefcount(followed.work) <= 2 and _clock.now() > followed.since + _HANDOVER
