"""Follows Gloo's unfinished works, so that the guard knows who waits, and can end the wait."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from commcheck._base import clock, name_exception, timings
from commcheck._guard.diagnose import abandoned
from commcheck._guard.diagnose.waits import Waits, has_no_handle
from commcheck._guard.model.journal import Journal, Kind
from commcheck._native import guard as native
from commcheck._native.guard import Entry, Followed, State
from commcheck._torch.interception import (
    backward_pass,
    break_connections,
    plain_is_completed,
    plain_wait,
)

_SLICE = timedelta(seconds=0.1)
_SLICE_OVER = "Operation timed out!"
_CUT_OFF = re.compile(r"timed? ?out|connection|socket|(read|write) error|broken pipe", re.I)


class Works(native.WorkTable):
    def __init__(self, journal: Journal, rank: int) -> None:
        super().__init__(plain_wait, _SLICE, native.StepClock(backward_pass))
        self.waits = Waits(rank, journal, self.followed, self.steps)
        self._journal = journal

    def wait(self, followed: Followed, check: Callable[[Entry], None], *limit: Any) -> bool:
        """Waits as `Work.wait` does. `check` raises the guard's errors."""
        entry = followed.entry
        if entry.state is State.IDLE:
            entry.state, entry.started = State.PENDING, clock.now()
            entry.timeout = float("inf") if limit else None  # the program expects it to expire
            self._journal.refresh(entry)
        elif entry.state is State.UNSEEN:
            entry.state = State.PENDING
        if limit:
            self.waits.note_thread(entry)
        with self.waits.timed() if limit else self.waits.awaiting(entry):
            finished = self._wait_in_slices(followed, check, limit)
        if entry.fault:  # the call has finished, but its result is wrong
            check(entry)
        entry.state = State.DONE
        if self.followed.pop(id(followed.work), None) and followed.then:
            followed.then()
        return finished

    def review(self) -> None:
        """Learns the fate of works that are waited for in C++, or never, and lets go of them."""
        for key, followed in self.followed.copy().items():
            if followed.opaque or followed.entry.error:
                if _is_dropped(followed):
                    self.followed.pop(key, None)
            elif plain_is_completed(followed.work):
                try:
                    plain_wait(followed.work)
                    followed.entry.state = State.DONE
                except RuntimeError as error:
                    self.note_error(followed.entry, error)
                if _is_dropped(followed) or not (followed.then or followed.entry.error):
                    self.followed.pop(key, None)

    def abandon(self) -> None:
        """After a fault, so that destroying the group does not wait for its works."""
        for followed in self._stuck():
            if not followed.abandoned:
                followed.abandoned = True  # it stays followed, so that a later wait gets the fault
                abandoned.keep(followed.group(), followed.work)

    def close(self) -> None:
        """Lets the guard's callbacks run. One that ran as the interpreter ends would abort it."""
        for followed in self._stuck():
            if followed.future is not None and (group := followed.group()) is not None:
                break_connections(group)
        for followed in self.followed.copy().values():
            if followed.future is not None:
                with contextlib.suppress(RuntimeError):  # Gloo's destructor would wait as long
                    plain_wait(followed.work)
        self.followed.clear()

    def _stuck(self) -> list[Followed]:
        return [
            each
            for each in self.followed.copy().values()
            if (each.entry.fault or each.entry.sequence.fault)
            and not (each.opaque or plain_is_completed(each.work))
        ]

    def note_error(self, entry: Entry, error: Exception) -> None:
        if entry.error:
            return
        entry.error = name_exception(error)
        expected = entry.timeout == float("inf")
        entry.state = State.CUT_OFF if is_cut_off(error) and not expected else State.DONE
        unheeded = self.waits.is_unheeded(entry)
        entry.settled = (
            entry.fault is not None
            or unheeded
            or (expected and entry.sequence.kind is Kind.MESSAGES)
        )
        if entry.state is State.CUT_OFF and not unheeded:
            self.waits.note_failure(entry)
        self._journal.refresh(entry)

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
        self.note_error(followed.entry, error)


def is_cut_off(error: Exception) -> bool:
    """Whether the backend has lost a connection or timed out."""
    return bool(_CUT_OFF.search(str(error)))


def _is_dropped(followed: Followed) -> bool:
    """Whether the program has let go of the work. Just after the launch, only C++ has it."""
    return has_no_handle(followed) and clock.now() > followed.since + timings.work_handover
