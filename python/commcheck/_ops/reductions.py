"""Checked reductions."""

from collections.abc import Mapping
from typing import Any, TypeVar

from commcheck._base import Timeout
from commcheck._buffers import array_of
from commcheck._comm import Call
from commcheck._ops.folding import Reduction, declare_lost, name_of_op
from commcheck._ops.mappings import all_reduce_values, is_number
from commcheck._ops.native import DECLINED, native

T = TypeVar("T")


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
    if (reduced := native.safe_all_reduce(value, op, group, timeout, tag)) is not DECLINED:
        return reduced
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
