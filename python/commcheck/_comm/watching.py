"""`watch()`: keeps a watcher running for whichever default group the process has."""

import contextlib
import os
import threading

from commcheck import _torch
from commcheck._base import at_exit, start_thread, timings
from commcheck._comm.registry import current_registry

_thread: threading.Thread | None = None
_exiting = threading.Event()


def watch() -> None:
    """Answers other ranks' "where are you?" from now on.

    The first checked call does the same. Call this early, so that a rank that is late for that
    first call can be located too. It may come before `init_process_group`, and never waits.
    """
    global _thread
    if _torch.in_loader_worker():
        return
    _expect_calls()
    if _thread is None:
        _thread = start_thread(_follow_groups)


def _follow_groups() -> None:
    while not _exiting.wait(timings.watch_interval):
        # The group may be destroyed while this looks at it.
        with contextlib.suppress(KeyError, RuntimeError, ValueError):
            _expect_calls()


def _expect_calls() -> None:
    if (registry := current_registry()) is not None:
        registry.expects_calls = True


def _stop() -> None:
    _exiting.set()
    if _thread is not None:
        _thread.join(timings.thread_at_exit)


def _after_fork() -> None:
    global _thread, _exiting
    _thread, _exiting = None, threading.Event()


at_exit(_stop)
os.register_at_fork(after_in_child=_after_fork)
