"""One pass over tensors: at once on the CPU, and queued on a GPU's current stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from commcheck import _torch
from commcheck._buffers.cuda import torch_arrays
from commcheck._guard.data.self_test import Scheme, summary_kernel
from commcheck._native import sums
from commcheck._torch.interception import unobserved

# The numbers of csrc/sums/summary.h.
FLOATS = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}
WORDS = {1: 4, 2: 5, 4: 6, 8: 7}  # by size


class Reading(Protocol):
    def done(self) -> bool: ...

    def summaries(self) -> bytes: ...


class _HostReading(NamedTuple):
    found: bytes

    def done(self) -> bool:
        return True

    def summaries(self) -> bytes:
        return self.found


def read(scheme: Scheme, tensors: Sequence[torch.Tensor], firsts: Sequence[int]) -> Reading | None:
    """None if they cannot be read. `firsts` number each tensor's first element in the call."""
    if not all(map(has_memory, tensors)):
        return None
    tensors = [each if each.is_contiguous() else _packed(each) for each in tensors]
    spans = [(t.data_ptr(), first, t.numel()) for t, first in zip(tensors, firsts, strict=True)]
    if all(each.is_cpu for each in tensors):
        return _HostReading(sums.summarize(scheme, spans))
    if not (kernel := kernel_for(tensors)):
        return None
    return kernel(*torch_arrays.current_handle(tensors[0]), scheme, spans)


def kernel_for(tensors: Sequence[torch.Tensor]) -> Callable[..., Reading] | None:
    """None unless all are on one GPU, whose kernels have passed their tests."""
    devices = {each.get_device() if each.is_cuda else -1 for each in tensors}
    device = devices.pop()
    return None if devices or device < 0 else summary_kernel(torch_arrays, device)


def read_values(tensor: torch.Tensor) -> Reading | None:
    """Of any one tensor of floats, to learn whether it is finite."""
    with unobserved():
        values = tensor._values() if tensor.is_sparse else tensor
        if values.dtype not in FLOATS or not is_plain(values):
            return None
        return read((FLOATS[values.dtype], values.numel(), 0), [values], [0])


def is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_nested or tensor.is_quantized or _torch.wraps_other_tensors(tensor))
    )


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    with unobserved():
        return tensor.contiguous()


def has_memory(tensor: torch.Tensor) -> bool:
    """FSDP frees the storage of tensors that keep their shape."""
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    return not tensor.nbytes or (
        tensor.data_ptr() != 0 and end <= tensor.untyped_storage().nbytes()
    )
