"""Bytes in host memory, and the checksums of their chunks."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from commcheck._native import crc32c

Bytes: TypeAlias = NDArray[np.uint8]  # one-dimensional and contiguous


class HostBuffer:
    """Parts that are read end to end, so that a pickle's large arrays need no copy."""

    __slots__ = ("_starts", "parts")

    def __init__(self, *parts: Bytes) -> None:
        self.parts = parts
        self._starts: list[int] | None = None

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def part(self, start: int, stop: int) -> HostBuffer:
        if start == 0 and len(self.parts) == 1 and stop >= len(self.parts[0]):
            return self
        starts = self._starts = self._starts or [0, *itertools.accumulate(map(len, self.parts))]
        first, end = bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)
        within = zip(self.parts[first:end], starts[first:end], strict=False)
        return HostBuffer(*(part[max(start - at, 0) : stop - at] for part, at in within))

    def copy_from(self, source: HostBuffer) -> None:
        if self.size:
            (part,), (values,) = self.parts, source.parts  # as arrays give
            part[:] = values

    def tobytes(self) -> bytes:
        return b"".join(map(np.ndarray.tobytes, self.parts))

    def fill(self, data: bytes) -> None:
        at = 0
        for part in self.parts:
            part.data[:] = data[at : (at := at + len(part))]


def host_digests(parts: Iterable[Bytes], chunk_size: int) -> list[int]:
    """The CRC32C of each chunk. Each part is read before the next is asked for."""
    digests, room = [], 0  # in the last chunk
    for part in parts:
        rest = part.data
        while rest:
            if not room:
                digests.append(0)
                room = chunk_size
            head, rest = rest[:room], rest[room:]
            digests[-1] = crc32c.extend(head, digests[-1])
            room -= len(head)
    return digests
