"""Objects as messages. Large arrays, tensors and bytes are parts of their own, never copied.

A message is one short pickle, or else: a header, the pickled tensors, the pickled object, and then
the large buffers of both. The part before the buffers may be cut anywhere after the header.
"""

import collections
import functools
import io
import pickle
import struct
import sys
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np

from commcheck import _torch
from commcheck._ops.pickling import tensor_blocks
from commcheck._ops.pickling.tensor_blocks import LARGE
from commcheck._torch import objects
from commcheck._transport import Message

_HEADER = struct.Struct("<cQ")  # a byte that starts no pickle, and the number of buffers
_MARK = b"\0"


def dump(obj: Any) -> Message:
    buffers: list[memoryview] = []
    tensors: list[Any] = []
    stream = _pickle(obj, buffers, tensors)
    if len(stream) == 1 and not buffers and not tensors:
        return stream
    memory: list[memoryview] = []
    blocks = _pickle(tensor_blocks.pack(tensors), memory, [])
    stream = [_HEADER.pack(_MARK, len(memory) + len(buffers)), *blocks, *stream]
    if sum(map(len, stream)) < 4 * LARGE:
        stream = [b"".join(stream)]
    return [*stream, *memory, *buffers]


def load(message: Message, borrowed: bool = False) -> Any:
    """The object lives in the message's buffers, unless they are `borrowed` from the original."""
    first = message[0]
    if first[0] != _MARK[0]:
        return pickle.loads(first)
    cut = len(message) - _HEADER.unpack_from(first)[1]
    arrays = (np.frombuffer(part, np.uint8) for part in message[cut:])
    buffers = map(np.copy, arrays) if borrowed else arrays
    stream = io.BufferedReader(_Concatenation(message[:cut]))
    stream.read(_HEADER.size)
    blocks = pickle.load(stream, buffers=buffers)
    unpickler = _Unpickler(stream, buffers=buffers)
    unpickler.tensors = tensor_blocks.unpack(blocks) if blocks else {}
    del blocks
    return unpickler.load()


def _pickle(obj: Any, buffers: list[memoryview], tensors: list[Any]) -> list[Any]:
    chunks: list[Any] = []
    file = SimpleNamespace(write=chunks.append)
    pickler = _TensorPickler(file, 5, buffer_callback=functools.partial(_stays_in_band, buffers))
    pickler.tensors = tensors
    pickler.dump(obj)
    return chunks


def _stays_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    data = buffer.raw()
    if len(data) >= LARGE:
        buffers.append(data)
    return len(data) < LARGE


class _TensorPickler(pickle.Pickler):
    __slots__ = ("tensors",)
    tensors: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray:
            return _reduce_array(obj)
        torch = sys.modules.get("torch")
        if torch is None:
            return NotImplemented
        if isinstance(obj, torch.Tensor):
            if not _is_plain_memory(obj, torch):
                return NotImplemented
            if kind is not torch.Tensor or obj.__dict__:
                return _reduce_dressed(obj, torch)
            if obj.is_conj() or obj.is_neg():
                obj = obj.detach().resolve_conj().resolve_neg().requires_grad_(obj.requires_grad)
            self.tensors.append(obj)
            return _tensor_at, (len(self.tensors) - 1,)
        # As in a quantized tensor. torch would restore a storage on the sender's device.
        if kind is torch.TypedStorage:
            return objects.typed, (objects.untyped(obj), obj.dtype)
        if kind is torch.UntypedStorage and obj.device.type in ("cpu", "cuda"):
            return _storage_of, (tensor_blocks.bytes_of(obj, 0, obj.nbytes()),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    tensors: dict[int, Any]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.tensors.__getitem__ if found is _tensor_at else found


def _tensor_at(position: int) -> NoReturn:
    """Stands for the unpickler's own look-up."""
    raise pickle.UnpicklingError("this pickle's tensors are in another part of its message")


def _storage_of(tensor: Any) -> Any:
    return tensor.untyped_storage()


def _is_plain_memory(tensor: Any, torch: Any) -> bool:
    """Other tensors reduce to plain ones or to storages."""
    return bool(
        (type(tensor) is torch.Tensor or not _torch.wraps_other_tensors(tensor))
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
    )


def _reduce_dressed(tensor: Any, torch: Any) -> Any:
    if type(tensor).__reduce_ex__ is not torch.Tensor.__reduce_ex__:
        return NotImplemented  # a Parameter, say, which pickles its plain data
    bare = torch.Tensor.as_subclass(tensor, torch.Tensor).detach()
    return objects.reduce_dressed(tensor, bare.requires_grad_(tensor.requires_grad))


def _reduce_array(array: Any) -> Any:
    """NumPy's own way copies strided arrays twice, and read-only ones arrive read-only."""
    dtype, size = array.dtype, array.nbytes
    if dtype.hasobject or not dtype.itemsize:
        return NotImplemented
    order = "F" if array.flags.fnc else "C"
    data: Any
    if size < LARGE:
        data = bytearray(array.tobytes(order))
    else:
        data = pickle.PickleBuffer(array.ravel(order).view(np.uint8))
        if data.raw().readonly:  # pickle would hand the receiver a read-only view of its memory
            return _writable_array, (array.shape, dtype, data, order)
    if order == "C":
        return np.ndarray, (array.shape, dtype, data)
    return np.ndarray, (array.shape, dtype, data, 0, None, order)


def _writable_array(shape: tuple[int, ...], dtype: Any, view: Any, order: Any) -> Any:
    return np.ndarray(shape, dtype, view.obj, order=order)


class _Concatenation(io.RawIOBase):
    def __init__(self, parts: Message) -> None:
        self._parts = collections.deque(memoryview(part) for part in parts if len(part))

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        if not self._parts:
            return 0
        part = self._parts.popleft()
        count = min(len(part), len(target))
        target[:count] = part[:count]
        if count < len(part):
            self._parts.appendleft(part[count:])
        return count
