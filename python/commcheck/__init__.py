"""Checked collectives for PyTorch jobs.

A call returns the sender's exact values, or fails fast and names the rank and the cause. Every
collective takes `group`, `timeout` (seconds or a timedelta) and `tag` (a label that must agree).
"""

from typing import TYPE_CHECKING

from commcheck._base import (
    CommCheckError,
    CorruptionError,
    MismatchError,
    MissingRankError,
    RankError,
    SharedDirError,
    __version__,
)
from commcheck._comm import watch

# ruff: noqa: F405
__all__ = [
    "CommCheckError",
    "CorruptionError",
    "MismatchError",
    "MissingRankError",
    "RankError",
    "SharedDirError",
    "__version__",
    "assert_same",
    "checksum",
    "collect_results",
    "guard",
    "run_once",
    "safe_all_gather",
    "safe_all_gather_object",
    "safe_all_reduce",
    "safe_all_to_all",
    "safe_barrier",
    "safe_broadcast",
    "safe_broadcast_object",
    "safe_broadcast_str",
    "safe_gather",
    "safe_gather_object",
    "safe_reduce_scatter",
    "safe_scatter",
    "shared_tmpdir",
    "watch",
]

if TYPE_CHECKING:
    from commcheck._guard import guard
    from commcheck._ops import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """The calls need NumPy, and `commcheck doctor` must start even where that is broken."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from commcheck import _guard, _ops, _torch

        calls = {each: getattr(_ops, each) for each in _ops.__all__ if each in __all__}
        globals().update({each: _torch.untraced(calls[each]) for each in calls}, guard=_guard.guard)
        # The interpreter looks attributes up faster in a module that has no __getattr__.
        globals().pop("__getattr__", None)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
