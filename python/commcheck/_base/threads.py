"""Every thread starts here. Work that can block without bound runs in a `Future`, to be left."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from commcheck._base import hooks
from commcheck._base.deadline import Deadline
from commcheck._base.timings import timings
from commcheck._native import host

T = TypeVar("T")

_MAX_IDLE = 4

_idle: "list[queue.SimpleQueue[Future[Any]]]" = []
_busy: set[int] = set()  # native thread ids


class NoThread(RuntimeError):
    """The process is out of memory or at its limit of threads."""


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def start_thread(
    target: Callable[..., object], *arguments: object, name: str = "commcheck"
) -> threading.Thread:
    """A daemon thread, which never delays the exit. Raises NoThread."""
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise NoThread(str(error)) from None
    return thread


class Future(Generic[T]):
    """Starts `work` on another thread. Raises NoThread, unless that is `deferred` to `result`."""

    def __init__(self, work: Callable[[], T], deferred: bool = False) -> None:
        self._work = work
        self._error: BaseException | None = None
        self._running = threading.Lock()
        self._running.acquire()
        self._done = False
        self.has_thread = True
        try:
            inbox = _idle.pop()
        except IndexError:
            try:
                inbox = _start_worker()
            except NoThread as error:
                if not deferred:
                    raise
                self._error, self._done, self.has_thread = NoThread(*error.args), True, False
                return
        inbox.put(self)
        if not _idle:
            # Python 3.12 starts no thread during exit, when one more future has to run.
            with contextlib.suppress(NoThread):
                _idle.insert(0, _start_worker())

    def wait(self, seconds: float) -> bool:
        if self._done or seconds <= 0:
            return self._done
        return Deadline(seconds).wait(self._join, interval=60.0)

    def result(self) -> T:
        if self._error is not None:
            try:
                raise self._error
            finally:
                # Its traceback now leads to the caller's frames, which may hold a process group.
                self._error = RuntimeError("the future's error has been raised already")
        return self._result

    def _run(self) -> None:
        _busy.add(thread := threading.get_native_id())
        try:
            self._result = self._work()
        except BaseException as error:
            self._error = error
        del self._work
        _busy.discard(thread)

    def _join(self, seconds: float) -> bool:
        if self._running.acquire(timeout=seconds):
            self._running.release()  # for the next thread that waits
        return self._done


def settle_at_exit() -> None:
    """Lets futures end, and keeps those that do not from aborting the interpreter later."""
    if _busy:
        Deadline(timings.futures_at_exit).poll(lambda: not _busy, 0.001)
    if threads := [*_busy, *(thread for hook in hooks.waking_threads for thread in hook())]:
        host.park_instead_of_abort(threads)


def _start_worker() -> "queue.SimpleQueue[Future[Any]]":
    inbox: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
    start_thread(_serve, inbox)
    return inbox


def _serve(inbox: "queue.SimpleQueue[Future[Any]]") -> None:
    staying = True
    while staying:
        future = inbox.get()
        future._run()
        if staying := len(_idle) < _MAX_IDLE:
            _idle.append(inbox)
        future._done = True
        future._running.release()
        del future  # it may hold a payload


def _forget_threads() -> None:
    _idle.clear()
    _busy.clear()


os.register_at_fork(after_in_child=_forget_threads)
