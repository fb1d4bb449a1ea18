"""Which reduction a call makes, where its kernel cannot read that from the arguments.

That is every reduction up to torch 2.8, and the factor of a pre-scaled sum. Callers leave a note.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commcheck._torch.dynamo import untraced
from commcheck._torch.interception.operators import REDUCTIONS
from commcheck._torch.interception.registration import BELOW_GUARD, redispatcher, register

_C: Any = torch._C
ARE_READABLE = any(
    schema.name == "op" and "c10d.ReduceOp" in str(schema)
    for schema in _C._jit_get_custom_class_schemas()
)
_NUMBERS = {name.lower(): number for number, name in REDUCTIONS.items()}
_UNKNOWN = -1


class _Note(threading.local):
    reduction: int | None = None
    options: Any = None


_note = _Note()
_functional = torch.library.Library("_c10d_functional", "IMPL")  # its kernels live as long


def overhear() -> None:
    if not ARE_READABLE:
        _overhear_methods()
        _overhear_functional_collectives()


def overheard() -> int | None:
    """The reduction of the call that this thread is making, if it is one of `REDUCTIONS`."""
    if _note.reduction is not None:
        return _note.reduction
    # DDP makes its calls in C++, from a hook on this node, and they are all sums.
    node = _C._current_autograd_node()
    return _NUMBERS["sum"] if node is not None and node.name().endswith("AccumulateGrad") else None


def premultiplier() -> float | None:
    """The factor of the pre-scaled sum that this thread is making, if it is a number.

    Only a Python caller's can be known, from the second such call on.
    """
    _overhear_methods()
    factor = None if _note.options is None else _note.options.__getstate__()[1]
    return factor if isinstance(factor, float) else None


def _noting(
    function: Callable[..., Any], read: Callable[[tuple[Any, ...]], tuple[int, Any]]
) -> Callable[..., Any]:
    @untraced
    def note(*args: Any, **kwargs: Any) -> Any:
        outer = _note.reduction, _note.options
        try:
            _note.reduction, _note.options = read(args)
            return function(*args, **kwargs)
        finally:
            _note.reduction, _note.options = outer

    return note


@functools.cache
def _overhear_methods() -> None:
    def read(args: tuple[Any, ...]) -> tuple[int, Any]:
        options = getattr(args[-1], "reduceOp", None) if args else None
        return _UNKNOWN if options is None else int(options.op), options

    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name and name[:2] != "__"]:
        setattr(dist.ProcessGroup, name, _noting(getattr(dist.ProcessGroup, name), read))


def _overhear_functional_collectives() -> None:
    def read(args: tuple[Any, ...]) -> tuple[int, Any]:
        return _NUMBERS.get(args[2], _UNKNOWN), None

    def passing_on(redispatch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda keyset, *given: redispatch(keyset & BELOW_GUARD, *given)

    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "_c10d_functional" and "." not in name:
            op = getattr(torch.ops._c10d_functional, name).default
            if [each.name for each in op._schema.arguments[1:2]] == ["reduce_op"]:
                with contextlib.suppress(RuntimeError):  # Somebody else has a kernel there.
                    register(_functional, name, _noting(passing_on(redispatcher(op)), read))
