"""Checksums of parameters, taken without waiting for a GPU."""

from collections.abc import Sequence
from typing import Any

import torch

from commcheck._buffers import checksum

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class Checksums:
    """Make it and read it on a thread of the program's, and not while it records a CUDA graph."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._values = [checksum(each) if each.is_cpu else None for each in tensors]
        self._copies: list[tuple[list[int], torch.Tensor, Any]] = []
        for device in {each.device for each in tensors if not each.is_cpu}:
            positions = [at for at, each in enumerate(tensors) if each.device == device]
            sums = torch.stack([sum_of_words(tensors[at]) for at in positions])
            copy = sums.to("cpu", non_blocking=True)
            self._copies.append((positions, copy, torch.cuda.current_stream(device).record_event()))

    def result(self) -> list[int] | None:
        """None until the GPU has got there."""
        if not all(event.query() for _, _, event in self._copies):
            return None
        for positions, copy, _ in self._copies:
            for at, value in zip(positions, copy.tolist(), strict=True):
                self._values[at] = value
        return [(value or 0) % 2**32 for value in self._values]


def sum_of_words(tensor: torch.Tensor) -> torch.Tensor:
    """Integers wrap, so it is exact in any order. In their own dtype they need no copy."""
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if values.is_contiguous() and values.nbytes % 4 == 0 and values.data_ptr() % 4 == 0:
        words = values.view(-1).view(torch.int32) if values.numel() else values.int()
    else:
        words = values.view(_WORDS.get(values.itemsize, torch.int64))
    return words.sum(dtype=words.dtype).to(torch.int32)
