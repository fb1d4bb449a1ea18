"""Which reduction a call makes, where its kernel cannot read that from the arguments.

That is every reduction up to torch 2.8, and the factor of a pre-scaled sum. Callers leave a note.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from commcheck._torch.dynamo import untraced
from commcheck._torch.interception.dispatch import calling_frame
from commcheck._torch.interception.operators import REDUCTIONS
from commcheck._torch.interception.registration import (
    BELOW_GUARD,
    redispatcher,
    register_functional,
)
from commcheck._torch.plain_calls import runs_backward

_C: Any = torch._C
ARE_READABLE = any(
    schema.name == "op" and "c10d.ReduceOp" in str(schema)
    for schema in _C._jit_get_custom_class_schemas()
)
_NUMBERS = {name.lower(): number for number, name in REDUCTIONS.items()}
_ReduceOp: Any = dist.ReduceOp
_Reading = tuple[int | None, Any]  # a reduction, and the object that holds its factor


class _Note(threading.local):
    reduction: int | None = None
    options: Any = None


_note = _Note()


def overhear() -> None:
    if not ARE_READABLE:
        _overhear_methods()
        _overhear_functional_collectives()


def overheard() -> int | None:
    """The reduction of the call that this thread is making. None if it cannot be known."""
    if _note.reduction is not None:
        return _note.reduction
    return _NUMBERS["sum"] if _is_ddps() else None


def _is_ddps() -> bool:
    """DDP makes its calls from a hook on a parameter's node, with no Python in between."""
    node = _C._current_autograd_node()
    if node is None or not node.name().endswith("AccumulateGrad"):
        return False
    frame = calling_frame()
    return frame is None or runs_backward(frame.f_code)


def premultiplier() -> float | None:
    """The factor of the pre-scaled sum that this thread is making, if it is a number.

    Only a Python caller's can be known, from the second such call on.
    """
    _overhear_methods()
    factor = None if _note.options is None else _note.options.__getstate__()[1]
    return factor if isinstance(factor, float) else None


def _noting(
    name: str, function: Callable[..., Any], read: Callable[..., _Reading]
) -> Callable[..., Any]:
    def note(first: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer = _note.reduction, _note.options
        try:
            _note.reduction, _note.options = read(*args, *kwargs.values())
            return function(first, *args, **kwargs)
        finally:
            _note.reduction, _note.options = outer

    # For a subclass of ProcessGroup, pybind11 takes this for an override. It would call it again
    # and again, unless it finds a frame of the method's name with the group as first argument.
    note.__code__ = note.__code__.replace(co_name=name)
    return untraced(note)


@functools.cache
def _overhear_methods() -> None:
    def read(*arguments: Any) -> _Reading:
        for each in arguments:
            if isinstance(each, _ReduceOp.RedOpType):
                return int(each), None
            options: Any = getattr(each, "reduceOp", each)
            if type(options) is _ReduceOp:
                return int(options.op), options
        return _NUMBERS["sum"], None

    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name and name[:2] != "__"]:
        setattr(dist.ProcessGroup, name, _noting(name, getattr(dist.ProcessGroup, name), read))


def _overhear_functional_collectives() -> None:
    def read(tensors: Any, reduction: str, *rest: Any) -> _Reading:
        return _NUMBERS.get(reduction), None

    def passing_on(redispatch: Callable[..., Any]) -> Callable[..., Any]:
        return lambda keyset, *given: redispatch(keyset & BELOW_GUARD, *given)

    for qualified in _C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "_c10d_functional" and "." not in name:
            op = getattr(torch.ops._c10d_functional, name).default
            if [each.name for each in op._schema.arguments[1:2]] == ["reduce_op"]:
                register_functional(name, _noting(name, passing_on(redispatcher(op)), read))
