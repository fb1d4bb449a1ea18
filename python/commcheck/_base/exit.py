"""What happens when the process ends: commcheck's exit handlers, and the exit status."""

import atexit
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from commcheck._base import hooks, threads
from commcheck._base.timings import timings
from commcheck._native import host

_handlers: list[Callable[[], None]] = []
_failed = 0  # the process whose status must not be 0


def at_exit(handler: Callable[[], None]) -> None:
    """The latest handler runs first. Each must bear being run twice, and in a forked child."""
    _handlers.append(handler)


def cover_forked_exit() -> None:
    """Children of multiprocessing hide their exception, and forked ones skip all exit handlers."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _run_handlers, exitpriority=-100)
        Finalize(None, _exit_if_failed, exitpriority=-200)


def fail_at_exit() -> None:
    """Lets the program go on, but turns an exit status of 0 into 1."""
    global _failed
    if _failed != os.getpid():
        _failed = os.getpid()
        host.fail_at_exit()
        hooks.before_bare_exit.append(_exit_if_failed)


def exit_with_failure() -> NoReturn:
    try:
        # On a thread, because a blocked one may hold a stream's lock.
        flusher = threads.start_thread(lambda: (sys.stdout.flush(), sys.stderr.flush()))
        flusher.join(timings.thread_at_exit)
    finally:
        os._exit(1)


@atexit.register
def _run_handlers() -> None:
    for handler in reversed(_handlers):
        handler()
    threads.settle_at_exit()


def _exit_if_failed() -> None:
    if _failed == os.getpid() and sys.exc_info()[1] is None:
        exit_with_failure()
