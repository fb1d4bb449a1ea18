"""Checked collectives on tensors and arrays."""

from typing import Any, TypeVar

from commcheck._base import Timeout
from commcheck._buffers import array_of
from commcheck._comm import Call
from commcheck._ops.arrays import broadcast, gather
from commcheck._ops.native import DECLINED, native

ArrayT = TypeVar("ArrayT")


def safe_broadcast(
    tensor: ArrayT,
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> ArrayT:
    """Fills `tensor` on every rank with its values on global rank `src`, and returns it.

    Ranks must agree on dtype, shape and kind of device, but not on strides. `src` defaults to the
    group's first rank. After an error the destination's contents are unspecified.
    """
    if (result := native.safe_broadcast(tensor, src, group, timeout, tag)) is not DECLINED:
        return result
    with Call("safe_broadcast", group, timeout, tag) as call:
        root, array = call.group_rank_of(src, "src"), array_of(tensor)
        received = broadcast(call, root, array)
    if received is not None:
        array.commit(received)
    return tensor


def safe_gather(
    tensor: ArrayT,
    dst: int | None = None,
    *,
    ragged: bool = False,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> list[ArrayT] | None:
    """Returns a new copy of every rank's `tensor` on global rank `dst`, and None elsewhere.

    The list follows the group's order. With `ragged`, first dimensions may differ.
    """
    if not ragged:
        result = native.safe_gather(tensor, dst, group, timeout, tag)
        if result is not DECLINED:
            return result
    with Call("safe_gather", group, timeout, tag) as call:
        return gather(call, call.group_rank_of(dst, "dst"), array_of(tensor), ragged) or None


def safe_all_gather(
    tensor: ArrayT,
    *,
    ragged: bool = False,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> list[ArrayT]:
    """Returns a new copy of every rank's `tensor` on every rank, in the group's order.

    With `ragged`, first dimensions may differ.
    """
    if not ragged:
        result = native.safe_all_gather(tensor, group, timeout, tag)
        if result is not DECLINED:
            return result
    with Call("safe_all_gather", group, timeout, tag) as call:
        return gather(call, None, array_of(tensor), ragged)
