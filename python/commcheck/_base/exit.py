"""The exit status of a process whose program may go on after a fault."""

import os
import sys
import threading
from typing import NoReturn

from commcheck._base import hooks
from commcheck._native import host

_failed = 0  # the process whose status must not be 0


def fail_at_exit() -> None:
    global _failed
    if _failed != os.getpid():
        _failed = os.getpid()
        host.fail_at_exit()
        hooks.before_bare_exit.append(_exit_if_failed)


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
