"""Puts a kernel into the dispatcher, and passes a call on to the next one."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_GUARD = _C.DispatchKey.BackendSelect
_functional = torch.library.Library("_c10d_functional", "IMPL")  # its kernels live as long

BELOW_GUARD = _C._dispatch_keyset_full_after(_GUARD)
number_of: Callable[[Any], int] = getattr(
    _C.DispatchKeySet, "raw_repr", lambda keyset: hash(repr(keyset))
)


def register(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the key set, and then the operator's arguments."""
    library.impl(name, kernel, _GUARD.name, with_keyset=True)


def register_functional(name: str, kernel: Callable[..., Any]) -> None:
    with contextlib.suppress(RuntimeError):  # Somebody else has a kernel there.
        register(_functional, name, kernel)


def redispatcher(op: Any) -> Callable[..., Any]:
    """Takes a key set below the guard, and then the operator's arguments."""
    redispatch: Callable[..., Any] = op._handle.redispatch_boxed
    return redispatch
