"""Checked reductions."""

import sys
from collections.abc import Mapping
from typing import Any, TypeVar

from commcheck._base import CommCheckError, Timeout
from commcheck._buffers import array_of
from commcheck._comm import Call
from commcheck._ops.folding import Reduction
from commcheck._ops.mappings import all_reduce_values, is_number

T = TypeVar("T")

_OPS = {"sum": "SUM", "avg": "AVG", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}
_LOST = "The input is lost, since part of it is overwritten, and the group is unusable."


def safe_all_reduce(
    value: T,
    op: Any = "sum",
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> T:
    """Combines `value` over all ranks, in the group's order. Every rank gets the same bits.

    An array is reduced in place and returned. A number, or a mapping of numbers and arrays, is left
    alone, and the result is a new number or dict. `op` is a `ReduceOp`, or "sum", "avg", "prod",
    "min" or "max". After an error an array is unchanged, unless the error says that it is lost.
    """
    call, reduction = Call("safe_all_reduce", group, timeout, tag), None
    try:
        with call:
            if isinstance(value, Mapping) or is_number(value):
                finish = all_reduce_values(call, name_of_op(op), value)
            else:
                reduction = Reduction(call, name_of_op(op))
                finish = reduction.all_reduce(array_of(value))
    except BaseException as error:
        if reduction is not None and reduction.overwritten:
            declare_lost(call, error)
        raise
    result = finish()
    return result if reduction is None else value


def safe_reduce_scatter(
    tensor: T,
    op: Any = "sum",
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> T:
    """Combines `tensor` over all ranks, and returns this rank's part of it as a new array.

    The first dimension is split as `tensor_split` does. `tensor` is left alone.
    """
    with Call("safe_reduce_scatter", group, timeout, tag) as call:
        result: T = Reduction(call, name_of_op(op)).reduce_scatter(array_of(tensor))
    return result


def name_of_op(op: Any) -> str:
    if isinstance(op, str):
        if op in _OPS:
            return str.__str__(op)
        shown = repr(op)
    else:
        ops = getattr(sys.modules.get("torch.distributed"), "ReduceOp", None)
        if ops is None or not isinstance(op, ops):
            raise TypeError(f"op must be a string or a ReduceOp, not {type(op).__name__}")
        kind = getattr(op, "op", op).name
        for name, member in _OPS.items():
            if member == kind:
                return name
        shown = f"ReduceOp.{kind}"
    raise ValueError(f'op must be "sum", "avg", "prod", "min" or "max", not {shown}')


def declare_lost(call: Call, error: BaseException) -> None:
    """A retry would add partial sums, so there must be none."""
    if isinstance(error, CommCheckError):
        error.args = (f"{error}\n  {_LOST}",)
        if error.group_usable:
            call.comm.break_with(error)
            call.comm.rounds.leave(f"lost its input in {call.title}")
    elif hasattr(error, "add_note"):  # an interrupt, with which the call has left the group
        error.add_note(f"{call.title}: {_LOST}")
