"""The collectives of tensors.py on CUDA tensors and CuPy arrays. Imported at the first of them."""

import math
from collections.abc import Sequence
from typing import Any

from commcheck._buffers import host
from commcheck._buffers.cuda import DeviceBytes, Gpu, gpu_of
from commcheck._comm import TOTAL, Call
from commcheck._ops.ragged import agree_on_rows
from commcheck._transport import Pattern, Plan
from commcheck._transport.gpu import transfer_arrays

_KIND = "cuda"  # CPU data takes other routes, so ranks must agree on this


def broadcast(call: Call, root: int, array: Any) -> None:
    gpu, dtype, shape = _describe(array)
    if root != call.comm.group_rank and array.nbytes:
        host.refuse_overlap(shape, gpu.library.strides(array), array.itemsize)
    transfer_arrays(
        call,
        Plan(Pattern.BROADCAST, root, call.comm.size),
        gpu,
        {root: array.nbytes},
        lambda: {root: gpu.bytes_of(array)},
        lambda note: call.agree(root, dtype, shape, note, TOTAL, _KIND),
    )


def gather(call: Call, plan: Plan, array: Any, ragged: bool) -> list[Any]:
    me = call.comm.group_rank
    gpu, dtype, shape = _describe(array)
    shapes = agree_on_rows(call, plan.root, dtype, shape, _KIND) if ragged else [shape] * plan.size
    results: list[Any] = []

    def allocate() -> dict[int, DeviceBytes]:
        source = gpu.bytes_of(array)
        if plan.receives(me):
            results.extend(gpu.library.empty(array, each) for each in shapes)
        slots = dict(enumerate(map(gpu.bytes_of, results)))
        if slots and source.size:
            gpu.library.assign(slots[me].flat(), source.flat())
        return slots | {me: source}

    def meet(note: bytes) -> Sequence[bytes]:
        if ragged:
            return call.step("allocate", note, TOTAL)
        return call.agree(plan.root, dtype, shape, note, TOTAL, _KIND)

    sizes = {group_rank: math.prod(each) * array.itemsize for group_rank, each in enumerate(shapes)}
    transfer_arrays(call, plan, gpu, sizes, allocate, meet)
    return results


def _describe(array: Any) -> tuple[Gpu, str, tuple[int, ...]]:
    if not host.is_on_gpu(array):
        raise host.unsupported(array)
    return gpu_of(array), host.dtype_name(array.dtype), tuple(array.shape)
