"""`guard()`: starts the guard, now or as soon as the program imports torch."""

import sys

from _commcheck_startup import notices
from _commcheck_startup.import_hook import after_torch
from commcheck._base import settings
from commcheck._guard.model.modes import modes
from commcheck._torch import allows_guard, untraced

_failed = False


@untraced
def guard(*, strict: bool = False, data: bool = False) -> None:
    """Checks every collective of this process from now on, whoever makes it.

    Call it on every rank at the same point, before or after `init_process_group`. The guards meet
    in the later of the two calls, and wait at most 4 s for a rank that has none. A later call can
    turn a mode on, but not off. On torch 2.1 it only says that the program runs unguarded.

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
            return
        from commcheck._guard.intercept.install import start

        start()
    except Exception as error:  # it would come out of the program's `import torch`
        _failed = True
        notices.cannot_start(error)
