"""What a collective needs from an array, in host memory or on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from commcheck._buffers.blocks import Index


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

    @property
    def nbytes(self) -> int: ...

    def block(self, slices: Index) -> Array:
        """A view. It queues nothing."""

    def require_writable(self) -> None:
        """Raises what `open` would, without its copy."""

    def read(self) -> Buffer:
        """The values in row-major order; a copy only if they are laid out otherwise."""

    def open(self) -> Buffer:
        """Where to receive values in row-major order. `commit` must follow."""

    def commit(self, received: Any) -> None:
        """Makes the array show the buffer that `open` gave. It cannot block or fail."""

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, Buffer]:
        """A new array of the same library, dtype and device, and its memory."""

    def scratch(self, size: int) -> Buffer:
        """New bytes on the same device, for a whole number of items."""

    def fold(self, op: str, out: Any, sources: Sequence[Any]) -> None:
        """Combines buffers of this dtype from left to right. `out` may be one of them."""

    def overwrite(self, opened: Any, values: Any) -> None:
        """Makes the array show `values`, which may be the buffer `opened` that `open` gave."""
