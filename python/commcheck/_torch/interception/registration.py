"""Puts a kernel into the dispatcher, and passes a call on to the next one.

Before torch 2.4 a kernel is not given its dispatch keys, and cannot redispatch. It then takes the
keys from the tensors, and calls the backend's kernel by its key.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from commcheck._torch.dynamo import untraced

_C: Any = torch._C
_GUARD = _C.DispatchKey.BackendSelect
_GIVES_KEYS = hasattr(torch._ops.OpOverload, "redispatch")

BELOW_GUARD = _C._dispatch_keyset_full_after(_GUARD)
number_of: Callable[[Any], int] = getattr(
    _C.DispatchKeySet, "raw_repr", lambda keyset: hash(repr(keyset))
)


def register(library: Any, name: str, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the key set, and then the operator's arguments."""

    @untraced
    def with_keys(*given: Any) -> Any:
        return kernel(_keys_of(given), *given)

    if _GIVES_KEYS:
        library.impl(name, kernel, _GUARD.name, with_keyset=True)
    else:
        library.impl(name, with_keys, _GUARD.name)


def redispatcher(op: Any) -> Callable[..., Any]:
    """Takes a key set below the guard, and then the operator's arguments."""
    if _GIVES_KEYS:
        redispatch: Callable[..., Any] = op._handle.redispatch_boxed
        return redispatch
    has_kernel = functools.cache(op.has_kernel_for_dispatch_key)

    def by_key(keyset: Any, *given: Any) -> Any:
        for key in keyset.highestPriorityTypeId(), _C.DispatchKey.CompositeExplicitAutograd:
            if has_kernel(key):
                return op._op_dk(key, *given)
        # Only as a last resort: the backend's own factory functions need that key.
        with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(_GUARD)):
            return op(*given)

    return by_key


def _keys_of(values: Sequence[Any]) -> Any:
    keys = _C.DispatchKeySet(_GUARD)
    for value in values:
        if type(value) is list:
            keys = keys | _keys_of(value)
        elif isinstance(value, torch.Tensor):
            keys = keys | _C._dispatch_keys(value)
    return keys
