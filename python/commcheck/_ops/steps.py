"""What the calls share that move their payload a bounded step at a time."""

import itertools
from collections.abc import Sequence
from typing import Any, cast

from commcheck._buffers import Array, Buffer, HostBuffer
from commcheck._comm import Call

# On one host a step stays in the cache. Elsewhere it must outweigh the waits at its ends.
_HOST_STEP, _NETWORK_STEP, _GPU_STEP = 4 << 20, 16 << 20, 64 << 20
# In a large group a step grows, up to a bound, so that messages do not become tiny.
_MESSAGE, _LARGEST_STEP = 256 << 10, 128 << 20


def step_bytes(call: Call, gpu: Any) -> int:
    """The most that a rank sends in a step, to all ranks together. It needs a round before it."""
    usual = _GPU_STEP if gpu else _HOST_STEP if len(call.comm.hosts) == 1 else _NETWORK_STEP
    return max(usual, min(call.comm.size * _MESSAGE, _LARGEST_STEP))


def split_evenly(count: int, parts: int) -> list[int]:
    """As `tensor_split` does."""
    each, longer = divmod(count, parts)
    return [each + 1] * longer + [each] * (parts - longer)


def cut(buffer: Buffer, sizes: Sequence[int]) -> list[Buffer]:
    starts = itertools.accumulate(sizes, initial=0)
    return [buffer.part(start, stop) for start, stop in itertools.pairwise(starts)]


class Slices:
    """Separate buffers, as the source of a plan that has one slice for each of them."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        starts = itertools.accumulate((buffer.size for buffer in buffers), initial=0)
        self._at = {at: each for at, each in zip(starts, buffers, strict=False) if each.size}

    def part(self, start: int, stop: int) -> Buffer:
        return self._at[start]


def require_one_device(arrays: Sequence[Array], what: str) -> None:
    if len({array.gpu and array.gpu[:2] for array in arrays}) > 1:
        raise ValueError(f"{what} must be all in host memory, or all on one GPU and of one library")


def in_host_memory(buffer: Buffer) -> HostBuffer:
    """For values that ride in records, which those on a GPU never do."""
    return cast(HostBuffer, buffer)
