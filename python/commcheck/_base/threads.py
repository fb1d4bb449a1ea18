"""Threads for work that can block without bound, so that the caller can walk away from it."""

import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from commcheck._base import clock, hooks
from commcheck._native import host

T = TypeVar("T")

_MAX_IDLE = 4

_idle: "list[queue.SimpleQueue[Future[Any]]]" = []
_busy: set[int] = set()  # native thread ids


class NoThread(RuntimeError):
    """The process is out of memory or at its limit of threads."""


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
            try:
                raise self._error
            finally:
                # Its traceback now leads to the caller's frames, which may hold a process group.
                self._error = RuntimeError("the task's error has been raised already")
        return self._result


class Future(Task[T]):
    """Starts `work` on another thread. Raises NoThread, unless that is `deferred` to `result`."""

    def __init__(self, work: Callable[[], T], deferred: bool = False) -> None:
        super().__init__(work)
        self._running = threading.Lock()
        self._running.acquire()
        self._done = False
        self.has_thread = True
        try:
            inbox = _idle.pop()
        except IndexError:
            try:
                inbox = _hire()
            except NoThread as error:
                if not deferred:
                    raise
                self._error, self._done, self.has_thread = NoThread(*error.args), True, False
                return
        inbox.put(self)
        if not _idle:
            # Python 3.12 starts no thread during exit, when one more job has to run.
            with contextlib.suppress(NoThread):
                _idle.insert(0, _hire())

    def wait(self, seconds: float) -> bool:
        give_up = clock.now() + seconds
        while not self._done and seconds > 0:
            if self._running.acquire(timeout=seconds):
                self._running.release()  # for the next thread that waits
            seconds = give_up - clock.now()
        return self._done


def settle_at_exit() -> None:
    """Lets jobs end, and keeps those that do not from aborting the interpreter later."""
    give_up = clock.now() + 0.05
    while _busy and clock.now() < give_up:
        time.sleep(0.001)
    if threads := [*_busy, *(thread for hook in hooks.waking_threads for thread in hook())]:
        host.park_instead_of_abort(threads)


def _hire() -> "queue.SimpleQueue[Future[Any]]":
    inbox: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    try:
        threading.Thread(target=_serve, args=(inbox,), name="commcheck", daemon=True).start()
    except RuntimeError as error:
        raise NoThread(str(error)) from None
    return inbox


def _serve(inbox: "queue.SimpleQueue[Future[Any]]") -> None:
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
