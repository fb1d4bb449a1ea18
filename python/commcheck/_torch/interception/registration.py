"""Puts a kernel into the dispatcher, and passes a call on to the next one."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_GUARD = _C.DispatchKey.BackendSelect

BELOW_GUARD = _C._dispatch_keyset_full_after(_GUARD)
number_of: Callable[[Any], int] = getattr(
    _C.DispatchKeySet, "raw_repr", lambda keyset: hash(repr(keyset))
)


def register(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the key set, and then the operator's arguments."""
    library.impl(name, kernel, _GUARD.name, with_keyset=True)


def redispatcher(op: Any) -> Callable[..., Any]:
    """Takes a key set below the guard, and then the operator's arguments."""
    redispatch: Callable[..., Any] = op._handle.redispatch_boxed
    return redispatch
