"""Checked collectives on tensors and arrays."""

from typing import Any, TypeVar

import numpy as np

from commcheck._base.settings import Timeout
from commcheck._buffers.host import on_host
from commcheck._comm import EVERYBODY, NOBODY, Call
from commcheck._ops.ragged import agree_on_rows
from commcheck._transport import Pattern, Plan, record_room, transfer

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
    with Call("safe_broadcast", group, timeout, tag) as call:
        root = call.group_rank_of(src, "src")
        sending = root == call.comm.group_rank
        array = on_host(tensor)
        if array is None:
            from commcheck._ops import device_tensors

            device_tensors.broadcast(call, root, tensor)
            return tensor
        data = array.read() if sending else array.open()
        if len(data) <= record_room(call, Pattern.BROADCAST):
            payload = data.tobytes() if sending else b""
            (payload,) = call.agree(root, array.dtype, array.shape, payload, root)
            if not sending:
                data.data[:] = payload
        else:
            call.agree(root, array.dtype, array.shape)
            transfer(call, Plan(Pattern.BROADCAST, root, call.comm.size), {root: [data]})
    if not sending:
        array.commit(data)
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
    with Call("safe_gather", group, timeout, tag) as call:
        plan = Plan(Pattern.GATHER, call.group_rank_of(dst, "dst"), call.comm.size)
        return _gather(call, plan, tensor, ragged) or None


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
    with Call("safe_all_gather", group, timeout, tag) as call:
        plan = Plan(Pattern.ALL_GATHER, None, call.comm.size)
        return _gather(call, plan, tensor, ragged)


def _gather(call: Call, plan: Plan, tensor: Any, ragged: bool) -> list[Any]:
    array = on_host(tensor)
    if array is None:
        from commcheck._ops import device_tensors

        return device_tensors.gather(call, plan, tensor, ragged)
    me = call.comm.group_rank
    shapes = [array.shape] * plan.size
    if ragged:
        shapes = agree_on_rows(call, plan.root, array.dtype, array.shape)
    # Allocated before the next round, so that running out of memory reaches the other ranks.
    results = [array.empty(shape) for shape in shapes] if plan.receives(me) else []
    slots = [result.memory() for result in results]
    data = array.read()
    if slots:
        slots[me][:] = data

    small = array.nbytes_of(max(shapes)) <= record_room(call, plan.pattern)
    payload, source = (data.tobytes(), EVERYBODY) if small else (b"", NOBODY)
    if ragged:
        payloads = call.step("allocate", payload, source)
    else:
        payloads = call.agree(plan.root, array.dtype, array.shape, payload, source)
    if small:
        for slot, payload in zip(slots, payloads, strict=False):
            slot[:] = np.frombuffer(payload, np.uint8)
    else:
        transfer(
            call, plan, {group_rank: [slot] for group_rank, slot in enumerate(slots)} | {me: [data]}
        )
    return [result.original for result in results]
