"""The tensors of a pickled object, as blocks of memory and views of them.

Tensors that overlap travel in one block, so they overlap again on arrival. A block holds only
what its views reach, never the rest of their storage.
"""

import ctypes
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from pickle import PickleBuffer
from typing import Any, TypeAlias

from commcheck._buffers import as_tensor, host_array
from commcheck._torch import objects

# From this size a buffer is a part of the message. It is also where pickle stops copying bytes.
LARGE = 64 << 10

# Plain tuples, as an object may hold a million tensors.
# Position among the tensors, dtype, offset in items, shape, strides, requires_grad:
_View: TypeAlias = tuple[int, Any, int, tuple[int, ...], tuple[int, ...], bool]
# The bytes, whether they come from a GPU, and their views:
Block: TypeAlias = tuple[Any, bool, list[_View]]
# First byte in the storage, the byte after the last, position, tensor:
_Span: TypeAlias = tuple[int, int, int, Any]


def pack(tensors: Sequence[Any]) -> list[Block]:
    """`tensors` are plain and strided, on the CPU or a GPU."""
    for on_gpu in {tensor.device: tensor for tensor in tensors if tensor.is_cuda}.values():
        from commcheck._transport.gpu import await_values

        await_values(on_gpu)
    by_storage: dict[object, list[_Span]] = {}
    for position, tensor in enumerate(tensors):
        span = _span(position, tensor)
        storage = tensor.untyped_storage()
        address, size = storage.data_ptr(), storage.nbytes()
        if span[1] and (span[1] > size or not address):
            raise ValueError("a tensor's storage has been freed")
        by_storage.setdefault((address, size) if span[1] else position, []).append(span)
    return [
        block
        for spans in by_storage.values()
        for run in (_overlapping(spans) if spans[1:] else [spans])
        for block in _blocks(run)
    ]


def unpack(blocks: Iterable[Block]) -> dict[int, Any]:
    import torch

    tensors = {}
    for data, from_gpu, views in blocks:
        gpu = objects.gpu_in_use() if from_gpu else None
        size = len(data)
        position, dtype, offset, shape, strides, requires_grad = views[0]
        if size < LARGE and len(views) == 1 and gpu is None:
            tensor = tensors[position] = torch.empty_strided(
                shape, strides, dtype=dtype, device="cpu", requires_grad=requires_grad
            )
            ctypes.memmove(tensor.data_ptr(), data, size)
            continue
        if size < LARGE:
            memory = torch.empty(size, dtype=torch.uint8, device="cpu")
            ctypes.memmove(memory.data_ptr(), data, size)
        else:
            memory = as_tensor(data)
        if gpu is not None:
            memory = memory.to(f"cuda:{gpu}")
        storage = memory.untyped_storage()
        for position, dtype, offset, shape, strides, requires_grad in views:
            tensor = memory.new_empty(0, dtype=dtype).set_(storage, offset, shape, strides)
            tensors[position] = tensor.requires_grad_(requires_grad)
    return tensors


def bytes_of(storage: Any, start: int, end: int) -> Any:
    """A uint8 tensor over a span of an untyped storage."""
    torch = sys.modules["torch"]
    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, start, (end - start,), (1,))


def _span(position: int, tensor: Any) -> _Span:
    size = tensor.nbytes
    if not size:
        return 0, 0, position, tensor
    itemsize = tensor.itemsize
    if not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        size = itemsize * (1 + sum((count - 1) * stride for count, stride in steps))
    start = tensor.storage_offset() * itemsize
    return start, start + size, position, tensor


def _overlapping(spans: list[_Span]) -> Iterator[list[_Span]]:
    run: list[_Span] = []
    end = 0
    for span in sorted(spans, key=operator.itemgetter(0)):
        if run and span[0] >= end:
            yield run
            run = []
        run.append(span)
        end = max(end, span[1])
    yield run


def _blocks(run: list[_Span]) -> list[Block]:
    start, end, _, first = run[0]
    wanted = first.nbytes
    for _, last, _, tensor in run[1:]:
        end, wanted = max(end, last), wanted + tensor.nbytes
    if end - start > wanted:  # mostly gaps, as with a column
        return _compacted(run)
    if run[1:]:
        start -= start % max(tensor.itemsize for *_, tensor in run)
    views = [
        (position, t.dtype, (at - start) // t.itemsize, tuple(t.shape), t.stride(), t.requires_grad)
        for at, _, position, t in run
    ]
    size, on_gpu = end - start, first.is_cuda
    if size < LARGE and not on_gpu:
        return [(ctypes.string_at(first.data_ptr() - (run[0][0] - start), size), False, views)]
    (data,) = host_array(bytes_of(first.untyped_storage(), start, end).cpu()).read().parts
    return [(data.tobytes() if size < LARGE else PickleBuffer(data.data), on_gpu, views)]


def _compacted(run: list[_Span]) -> list[Block]:
    """Copies without the gaps. Equal views share one."""
    copies: dict[object, Any] = {}
    runs: dict[object, list[_Span]] = {}
    for start, _, position, tensor in run:
        view = start, tensor.dtype, tensor.shape, tensor.stride()
        if view not in copies:
            copies[view] = tensor.detach().contiguous()
        copy = copies[view].detach().requires_grad_(tensor.requires_grad)
        runs.setdefault(view, []).append(_span(position, copy))
    return [block for spans in runs.values() for block in _blocks(spans)]
