"""The `Array` and `Buffer` of CUDA arrays, on their own device and the current stream."""

import copy
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, cast

from commcheck._buffers import host
from commcheck._buffers.blocks import Index
from commcheck._buffers.cuda.library import ArrayLibrary


class Gpu(NamedTuple):
    """Where a caller's work goes."""

    library: ArrayLibrary
    device: int
    stream: Any  # a torch or CuPy stream

    def bytes_of(self, array: Any) -> "CudaBuffer":
        """Views an array of this GPU. Queues a copy on the current stream if it is strided."""
        packed = self.library.packed(array)
        return CudaBuffer(self.library, array, packed, self.device, self.stream, 0, packed.nbytes)


class CudaBuffer(NamedTuple):
    """A range of an array's values in row-major order. All work on it goes to `stream`."""

    library: ArrayLibrary
    array: Any
    packed: Any  # `array`, or a copy where its memory is laid out otherwise
    device: int
    stream: Any  # a torch or CuPy stream
    offset: int
    size: int

    @property
    def address(self) -> int:
        return self.library.address(self.packed) + self.offset

    @property
    def stream_handle(self) -> int:
        return self.library.handle(self.stream)

    def on_stream(self) -> AbstractContextManager[object]:
        """Makes the device and the stream current for the array's library, on any thread."""
        return self.library.on_stream(self.device, self.stream)

    def flat(self) -> Any:
        """These bytes as a uint8 array of the same library, without a copy."""
        whole = self.library.as_bytes(self.packed)
        return whole if self.size == whole.nbytes else whole[self.offset : self.offset + self.size]

    def part(self, start: int, stop: int) -> "CudaBuffer":
        """The bytes [start:stop], clipped like a slice."""
        span = range(self.offset, self.offset + self.size)[start:stop]
        return self._replace(offset=span.start, size=len(span))

    def copy_from(self, source: "CudaBuffer") -> None:
        if self.size:
            self.library.assign(self.flat(), source.flat())

    def write_back(self) -> None:
        """Makes what was written to the bytes appear in the array."""
        if self.packed is not self.array:
            with self.on_stream():
                self.library.assign(self.array, self.packed)


class CudaArray:
    """Creating it queues nothing. Its methods need the stream of `gpu` to be current."""

    device_type: str | None = "cuda"

    def __init__(self, array: Any) -> None:
        self.original, self.gpu = array, gpu_of(array)
        self.dtype = host.dtype_name(array.dtype)
        self.shape: tuple[int, ...] = tuple(array.shape)
        self.itemsize: int = array.itemsize

    def read(self) -> CudaBuffer:
        return self.gpu.bytes_of(self.original)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    def block(self, slices: Index) -> "CudaArray":
        if not slices:
            return self
        block, whole = copy.copy(self), self.original
        if host.is_tensor(whole):
            host.require_dense(whole)
            whole = whole.detach()
        block.original = whole[slices]
        block.shape = tuple(block.original.shape)
        return block

    def require_writable(self) -> None:
        if host.is_tensor(self.original):
            host.require_dense(self.original)
        if self.nbytes:
            host.refuse_overlap(self.shape, self.gpu.library.strides(self.original), self.itemsize)

    def open(self) -> CudaBuffer:
        self.require_writable()
        return self.read()

    def commit(self, received: CudaBuffer) -> None:
        """The transport has called `write_back`, which can block."""

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, CudaBuffer]:
        result = self.gpu.library.empty(self.original, shape)
        return result, self.gpu.bytes_of(result)

    def scratch(self, size: int) -> CudaBuffer:
        return self.empty((size // self.itemsize,))[1]

    def fold(self, op: str, out: CudaBuffer, sources: Sequence[CudaBuffer]) -> None:
        from commcheck._buffers.cuda.fold import fold  # imports torch

        library, device, stream = self.gpu
        if out.size:
            with library.for_torch(device, stream):
                flat, *operands = (library.as_tensor(each.flat()) for each in (out, *sources))
                fold(self.dtype, op, flat, operands)

    def overwrite(self, opened: CudaBuffer, values: CudaBuffer) -> None:
        if values is not opened:
            with opened.on_stream():
                opened.copy_from(values)
        opened.write_back()


def library_of(array: Any) -> ArrayLibrary:
    if not host.is_on_gpu(array):
        raise TypeError(f"expected a CUDA tensor or a CuPy array, not {type(array).__name__}")
    return _library("torch" if host.is_tensor(array) else "cupy")


def gpu_of(array: Any) -> Gpu:
    """The array's device, and this thread's current stream there. It queues nothing."""
    library = library_of(array)
    device, stream = library.current_stream(array)
    refuse_capture(library, device, library.handle(stream))
    return Gpu(library, device, stream)


def cuda_buffer(array: Any) -> CudaBuffer:
    """Views a CUDA tensor or CuPy array. Queues a copy on the device if it is not contiguous."""
    return gpu_of(array).bytes_of(array)


def refuse_capture(library: ArrayLibrary, device: int, stream_handle: int) -> None:
    """The stream is the device's current one. The default stream, handle 0, cannot capture."""
    if stream_handle and library.is_capturing(device):
        raise RuntimeError(
            "commcheck cannot run during CUDA graph capture, because it has to wait for a "
            "checksum; call it before or after the captured region"
        )


@cache
def _library(name: str) -> ArrayLibrary:
    return cast(ArrayLibrary, import_module(f"commcheck._buffers.cuda.{name}_arrays"))
