"""`guard()`: starts the guard, now or as soon as the program imports torch."""

import contextlib
import sys

from _commcheck_startup import notices
from _commcheck_startup.import_hook import after_torch
from commcheck._base import settings
from commcheck._comm import watch
from commcheck._guard.model.modes import modes
from commcheck._status import recorder
from commcheck._torch import after_default_group_changes, allows_guard, default_group, untraced

_failed = False


@untraced
def guard(*, strict: bool = False, data: bool = False) -> None:
    """Checks every collective of this process from now on, whoever makes it.

    Call it on every rank at the same point, before or after `init_process_group`. The guards meet
    in the later of the two calls, and wait at most 4 s for a rank that has none. A later call can
    turn a mode on, but not off. Before torch 2.4 it says that the program runs unguarded, and
    does what `watch()` does.

    Args:
        strict: Waits until all ranks agree before each synchronous call.
        data: Also checks payloads: raises for changed bytes and wrong sums, and warns of NaN.
    """
    settings.read()  # a bad setting is refused here, not on another thread
    modes.strict |= bool(strict)
    modes.data |= bool(data)
    after_torch(_start)


def _start() -> None:
    global _failed
    if _failed:
        return
    try:
        if not sys.modules["torch"].distributed.is_available():
            return
        if not allows_guard():
            notices.torch_is_too_old(sys.modules["torch"].__version__)
            recorder.replaces_guard = True
            after_default_group_changes(_watch)
            _watch()
            return
        from commcheck._guard.intercept.install import start

        start()
    except Exception as error:  # it would come out of the program's `import torch`
        _failed = True
        notices.cannot_start(error)


def _watch() -> None:
    with contextlib.suppress(Exception):  # it would come out of `init_process_group`
        if default_group():
            watch()
