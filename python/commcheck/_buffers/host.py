"""Tensors and NumPy arrays as bytes in row-major order, whatever their layout in memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commcheck import _torch
from commcheck._buffers.blocks import Index
from commcheck._buffers.host_buffer import Bytes, HostBuffer
from commcheck._native import host, reduce


class HostArray:
    """The `Array` of a NumPy array."""

    __slots__ = ("_values", "dtype", "itemsize", "original", "shape")
    device_type: str | None = None
    gpu: Any = None

    def __init__(self, array: Any) -> None:
        if array.dtype.hasobject:
            raise TypeError(f"dtype {array.dtype} holds references; use the object calls")
        if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; use the object calls")
        self.original: Any = array
        self._values: NDArray[Any] = np.asarray(array)
        self.dtype = dtype_name(array.dtype)
        self.shape: tuple[int, ...] = array.shape
        self.itemsize: int = array.itemsize

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def block(self, slices: Index) -> HostArray:
        if not slices:
            return self
        block = object.__new__(type(self))
        block.original, block.dtype, block.itemsize = self.original, self.dtype, self.itemsize
        block._values = self._values[slices]
        block.shape = block._values.shape
        return block

    def values(self) -> NDArray[Any]:
        """A strided view whose items have the values' bytes."""
        if not _has_gaps(self._values.dtype):
            return self._values
        without_neighbours = np.zeros(self.shape, self._values.dtype)
        _assign_fields(without_neighbours, self._values)
        return without_neighbours

    def read(self) -> HostBuffer:
        return HostBuffer(flatten(self.values()))

    def require_writable(self) -> None:
        values = self._values
        if not values.flags.writeable:
            raise ValueError("the destination is read-only")
        if not values.flags.c_contiguous:
            refuse_overlap(values.shape, values.strides, values.itemsize)

    def open(self) -> HostBuffer:
        self.require_writable()
        return HostBuffer(flatten(self._values)) if self._is_packed() else self.scratch(self.nbytes)

    def commit(self, received: HostBuffer) -> None:
        values = self._values
        if not self._is_packed():
            _assign_fields(values, received.parts[0].view(values.dtype).reshape(values.shape))

    def _is_packed(self) -> bool:
        return self._values.flags.c_contiguous and not _has_gaps(self._values.dtype)

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, HostBuffer]:
        result = np.empty(shape, self._values.dtype)
        return result, HostBuffer(flatten(result))

    def scratch(self, size: int) -> HostBuffer:
        return HostBuffer(np.empty(size, np.uint8))

    def fold(self, op: str, out: HostBuffer, sources: Sequence[HostBuffer]) -> None:
        if out.size:
            reduce.fold(self.dtype, op, out.parts[0].data, [each.parts[0].data for each in sources])

    def overwrite(self, opened: HostBuffer, values: HostBuffer) -> None:
        if values is not opened:
            opened.copy_from(values)
        self.commit(opened)


class HostTensor(HostArray):
    """The `Array` of a CPU tensor."""

    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        self.original = tensor
        self.dtype = dtype_name(tensor.dtype)
        self.shape = tuple(tensor.shape)
        self.itemsize = tensor.element_size()
        self._values = _memory_of(tensor)

    def _is_lazy(self) -> bool:
        """Whether the values differ from the memory by a pending conjugation or negation."""
        return bool(self.original.is_conj() or self.original.is_neg())

    def values(self) -> NDArray[Any]:
        if self._is_lazy():
            return _memory_of(self.original.detach().resolve_conj().resolve_neg())
        return self._values

    def block(self, slices: Index) -> HostArray:
        if slices and self._is_lazy():
            return HostTensor(self.original.detach()[slices])
        return super().block(slices)

    def require_writable(self) -> None:
        # torch has no read-only flag, even for a tensor over a read-only mapping.
        if self._values.size and not host.is_writable(self.original.data_ptr()):
            raise ValueError("the destination is read-only")
        super().require_writable()

    def commit(self, received: HostBuffer) -> None:
        super().commit(received)
        if self._is_lazy():
            # The memory now holds the values, so the view shows what the memory should hold.
            self._values[...] = self.values()

    def empty(self, shape: tuple[int, ...]) -> tuple[Any, HostBuffer]:
        torch = sys.modules["torch"]
        result = torch.empty(shape, dtype=self.original.dtype, device="cpu")
        memory = flatten(_memory_of(result))
        host.prefer_huge_pages(memory)  # as NumPy does for its arrays
        return result, HostBuffer(memory)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_on_gpu(value: Any) -> bool:
    if is_tensor(value):
        return bool(value.is_cuda)
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def require_dense(tensor: Any) -> None:
    torch = sys.modules["torch"]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        kind = "nested" if tensor.is_nested else "quantized" if tensor.is_quantized else None
        raise TypeError(f"expected a dense tensor, not a {kind or tensor.layout} one")
    if _torch.wraps_other_tensors(tensor):
        raise TypeError(
            f"a {type(tensor).__name__} is sharded or wraps other tensors; pass a plain tensor, "
            "such as its to_local() or full_tensor()"
        )
    if (reach := tensor.numel()) and not tensor.is_contiguous():
        reach = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + reach) * tensor.element_size()
    if reach and needed > tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has been freed or shrunk")


def on_host(value: Any) -> HostArray | None:
    """None if this is no array in host memory."""
    if isinstance(value, np.ndarray):
        return HostArray(value)
    if not is_tensor(value):
        return None
    require_dense(value)
    return HostTensor(value) if value.is_cpu else None


def host_array(value: Any) -> HostArray:
    array = on_host(value)
    if array is None:
        raise unsupported(value)
    return array


def unsupported(value: Any) -> TypeError:
    if is_tensor(value):
        return TypeError(f"tensors on device {value.device} are not supported")
    return TypeError(f"expected a tensor or an array, not {type(value).__name__}")


def flatten(values: NDArray[Any]) -> Bytes:
    if not values.nbytes:
        return np.empty(0, np.uint8)
    return values.ravel().view(np.uint8)


def as_tensor(data: Bytes) -> Any:
    """A tensor over the same memory. torch would warn of a read-only array that it only reads."""
    torch = sys.modules["torch"]
    if not len(data):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    # Not from_numpy: a torch built for NumPy 1 refuses that beside NumPy 2.
    writable = _array_at(data, data.ctypes.data, data.shape, None, 1)
    return torch.frombuffer(writable, dtype=torch.uint8)


@functools.lru_cache(maxsize=256)
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _has_gaps(dtype: np.dtype[Any]) -> bool:
    """As in `records[["a", "c"]]`, where the gap is a field that the view leaves out."""
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    return sum(f.itemsize for f in fields) < dtype.itemsize or any(
        _has_gaps(f.base) for f in fields
    )


def _assign_fields(destination: NDArray[Any], source: NDArray[Any]) -> None:
    if destination.dtype.names is None:
        destination[...] = source
    for name in destination.dtype.names or ():
        _assign_fields(destination[name], source[name])


class _Memory:
    __slots__ = ("__array_interface__", "owner")
    __array_interface__: dict[str, object]
    owner: object


def _array_at(
    owner: object, address: int, shape: tuple[int, ...], strides: tuple[int, ...] | None, size: int
) -> NDArray[Any]:
    memory = _Memory()
    memory.owner = owner
    memory.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "strides": strides,
        "typestr": f"=u{size}" if size <= 8 else f"|V{size}",
    }
    return np.asarray(memory)


def _memory_of(tensor: Any) -> NDArray[Any]:
    # Not tensor.numpy(): that forbids resizing the storage ever after, which FSDP does.
    size, shape = tensor.element_size(), tuple(tensor.shape)
    if 0 in shape:
        return np.empty(shape, f"V{size}")
    strides = None if tensor.is_contiguous() else tuple(step * size for step in tensor.stride())
    return _array_at(tensor, tensor.data_ptr(), shape, strides, size)


def refuse_overlap(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> None:
    """`strides` are in bytes."""
    if _overlaps_itself(shape, strides, itemsize):
        raise ValueError("the destination's elements share memory, as after expand()")


def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    axes = sorted((abs(s), n) for s, n in zip(strides, shape, strict=True) if n > 1)
    reach = itemsize
    for stride, count in axes:
        if stride == 0:
            return True
        if stride < reach:  # interleaved axes: only the offsets themselves can tell
            offsets = functools.reduce(np.add.outer, (np.arange(n) * s for s, n in axes))
            return bool((np.diff(np.sort(offsets, axis=None)) < itemsize).any())
        reach += stride * (count - 1)
    return False
