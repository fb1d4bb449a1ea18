"""Cuts a shape into blocks of bounded size, so that no strided array is copied as a whole."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

Index: TypeAlias = tuple[slice, ...]


class Block(NamedTuple):
    slices: Index  # none for the whole array
    start: int  # of its bytes, in row-major order
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def blocks_of(shape: tuple[int, ...], itemsize: int, limit: int) -> Iterator[Block]:
    """At least one, in row-major order, of up to `limit` bytes or else one item.

    With fewer rows there are no more blocks, and none is larger than its counterpart.
    """
    size = math.prod(shape) * itemsize
    if size <= max(limit, itemsize):
        yield Block((), 0, size)
        return
    axis, inner = 0, size // shape[0]
    while inner > max(limit, itemsize):
        axis += 1
        inner //= shape[axis]
    count, start = max(1, limit // inner), 0
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], count):
            end = min(first + count, shape[axis])
            slices = (*(slice(at, at + 1) for at in outer), slice(first, end))
            yield Block(slices, start, start := start + (end - first) * inner)
