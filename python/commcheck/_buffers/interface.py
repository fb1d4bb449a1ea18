"""What a collective needs from an array, in host memory or on a GPU."""

from __future__ import annotations

from typing import Any, Protocol


class Buffer(Protocol):
    """Bytes that a transport reads or fills."""

    @property
    def size(self) -> int: ...

    def part(self, start: int, stop: int) -> Buffer:
        """The bytes [start:stop], without a copy."""

    def copy_from(self, source: Any) -> None:
        """`source` is a buffer of the same kind and size."""


class Array(Protocol):
    """A program's array. The methods of one on a GPU queue work there, so they can block."""

    original: Any
    # Ranks must agree on these three.
    dtype: str
    shape: tuple[int, ...]
    device_type: str | None  # None in host memory

    itemsize: int
    gpu: Any  # a cuda.Gpu, or None in host memory

    def read(self) -> Buffer:
        """The values in row-major order; a copy only if they are laid out otherwise."""

    def open(self) -> Buffer:
        """Where to receive values in row-major order. `commit` must follow."""

    def commit(self, received: Any) -> None:
        """Makes the array show the buffer that `open` gave. It cannot block or fail."""

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, Buffer]:
        """A new array of the same library, dtype and device, and its memory."""
