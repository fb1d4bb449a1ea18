"""The collectives on arrays, in host memory or on a GPU."""

# Otherwise each call would evaluate the annotations of its inner functions.
from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from commcheck._buffers import Array, Buffer
from commcheck._comm import Call
from commcheck._protocol import EVERYBODY
from commcheck._transport import Buffers, plan_broadcast, plan_gather, transfer


def broadcast(call: Call, root: int, array: Array) -> Buffer | None:
    """Returns what a receiver must `commit`, once it has left the call."""
    opened: dict[int, Buffer] = {}

    def allocate() -> Buffers:
        if root == call.comm.group_rank:
            return array.read(), {}
        opened[root] = array.open()
        return None, opened

    def meet(payload: bytes, source: int) -> Sequence[bytes]:
        return call.agree(root, array.dtype, array.shape, payload, source, array.device_type)

    plan = plan_broadcast(call.comm.size, root, math.prod(array.shape) * array.itemsize)
    transfer(call, plan, allocate, meet, array.gpu)
    return opened.get(root)


def gather(call: Call, root: int | None, array: Array, ragged: bool) -> list[Any]:
    """Every rank's array on `root`, or with no root on all. Other ranks get an empty list."""
    me, results = call.comm.group_rank, []
    if ragged:
        shapes = _agree_on_rows(call, root, array)
        sizes = tuple(math.prod(shape) * array.itemsize for shape in shapes)
    else:
        shapes = [array.shape] * call.comm.size
        sizes = (math.prod(array.shape) * array.itemsize,) * call.comm.size

    def allocate() -> Buffers:
        source, slots = array.read(), {}
        if root is None or root == me:
            for sender, shape in enumerate(shapes):
                result, slots[sender] = array.empty(shape)
                results.append(result)
            slots[me].copy_from(source)
        return source, slots

    def meet(payload: bytes, source: int) -> Sequence[bytes]:
        if ragged:
            return call.step("allocate", payload, source)
        return call.agree(root, array.dtype, array.shape, payload, source, array.device_type)

    transfer(call, plan_gather(me, root, sizes), allocate, meet, array.gpu)
    return results


def _agree_on_rows(call: Call, root: int | None, array: Array) -> list[tuple[int, ...]]:
    """Every rank's shape, where first dimensions may differ."""
    if not array.shape:
        raise ValueError("ragged=True needs a tensor with at least one dimension")
    rows, *rest = array.shape
    counts = call.agree(root, array.dtype, ("*", *rest), b"%d" % rows, EVERYBODY, array.device_type)
    return [(int(count), *rest) for count in counts]
