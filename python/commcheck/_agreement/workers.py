"""Threads for work that can block without bound, so that the caller can walk away from it."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from commcheck import _clock, _hooks
from commcheck._native import host

T = TypeVar("T")

_MAX_IDLE = 4

_idle: "list[queue.SimpleQueue[Job[Any]]]" = []
_busy: set[int] = set()  # native thread ids


class Task(Generic[T]):
    """Work for another thread to `run`, and then its outcome."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = work
        self._error: BaseException | None = None

    def run(self) -> None:
        _busy.add(thread := threading.get_native_id())
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        del self._work
        _busy.discard(thread)

    def result(self) -> T:
        if self._error is not None:
            raise self._error
        return self._result


class Job(Task[T]):
    """Starts `work` on another thread."""

    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__(work)
        self._running = threading.Lock()
        self._running.acquire()
        self._done = False
        try:
            inbox = _idle.pop()
        except IndexError:
            inbox = _hire()
        inbox.put(self)
        if not _idle:
            # Python 3.12 starts no thread during exit, when one more job has to run.
            with contextlib.suppress(RuntimeError):
                _idle.insert(0, _hire())

    def wait(self, seconds: float) -> bool:
        return self._done or self._running.acquire(timeout=max(seconds, 0))


def settle_at_exit() -> None:
    """Lets jobs end, and keeps those that do not from aborting the interpreter later."""
    give_up = _clock.now() + 0.05
    while _busy and _clock.now() < give_up:
        time.sleep(0.001)
    if threads := [*_busy, *(thread for hook in _hooks.waking_threads for thread in hook())]:
        host.park_instead_of_abort(threads)


def _hire() -> "queue.SimpleQueue[Job[Any]]":
    inbox: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=(inbox,), name="commcheck", daemon=True).start()
    return inbox


def _serve(inbox: "queue.SimpleQueue[Job[Any]]") -> None:
    staying = True
    while staying:
        job = inbox.get()
        job.run()
        if staying := len(_idle) < _MAX_IDLE:
            _idle.append(inbox)
        job._done = True
        job._running.release()
        del job  # it may hold a payload


def _forget_threads() -> None:
    _idle.clear()
    _busy.clear()


os.register_at_fork(after_in_child=_forget_threads)
