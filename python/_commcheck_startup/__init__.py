"""Guards a process that has inherited COMMCHECK_GUARD. `commcheck-guard.pth` calls `activate`.

This runs in every such process, pip included. So it lies outside the `commcheck` package, which it
imports only after torch, and it must work when that package is broken.
"""

import os

from _commcheck_startup import notices, variable
from _commcheck_startup.import_hook import after_torch

_modes: set[str] | None = None


def activate() -> None:
    global _modes
    try:
        _modes = variable.read()
    except ValueError as error:
        notices.say_once(f"{error}. The variable is ignored.")
    if _modes is not None:
        after_torch(_start)


def deactivate() -> None:
    """Keeps the variable from guarding this process, if torch is not loaded, and its children."""
    global _modes
    _modes = None
    os.environ.pop(variable.NAME, None)


def _start() -> None:
    if _modes is None:
        return
    try:
        from commcheck._guard import guard

        guard(strict="strict" in _modes, data="data" in _modes)
    except Exception as error:
        notices.cannot_start(error)
