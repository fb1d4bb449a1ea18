"""Outputs of one call that share memory."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from commcheck._guard.model.sites import Site
from commcheck._status import findings
from commcheck._torch import wraps_other_tensors
from commcheck._torch.interception import Dispatched


class _Extent(NamedTuple):
    """Bytes that surely belong to a tensor."""

    start: int
    stop: int
    position: int


def check_overlaps(call: Dispatched, site: Site, rank: int) -> None:
    """An input may be a part of the output, except in `all_to_all`, which overwrites it unsent."""
    exchanges = call.call.startswith("all_to_all")
    if len(call.outputs) < 2 and not exchanges:
        return
    outputs = sorted(_extents(call.outputs))
    text = ""
    for one, other in itertools.pairwise(outputs):
        if other.start < one.stop:
            first, second = sorted((one.position, other.position))
            text = (
                f"outputs {first} and {second} share memory, so one overwrites the other\n"
                "  Give each its own tensor: [torch.zeros(n)] * size lists one tensor many times."
            )
            break
    # This rank's own part is only copied, and so may stay where it is.
    own = call.group.rank() if call.call == "all_to_all" else None
    starts = [each.start for each in outputs]
    for read in _extents(call.inputs) if exchanges else ():
        before = bisect.bisect_left(starts, read.stop)
        for written in outputs[max(before - 2, 0) : before]:
            if read.start < written.stop and not (read == written and read.position == own):
                text = "its output shares memory with its input, which it overwrites before sending"
    if text:
        text = f"{call.call} on rank {rank} at {site.text}: {text}"
        findings.warn("shared_memory", text, [rank], topic=site.place)


def _extents(tensors: Sequence[torch.Tensor]) -> list[_Extent]:
    """Columns of one matrix interleave, so of a tensor with gaps only the first value counts."""
    return [
        _Extent(start, start + (each.nbytes if each.is_contiguous() else each.itemsize), position)
        for position, each in enumerate(tensors)
        if has_plain_memory(each) and (start := each.data_ptr())
    ]


def has_plain_memory(tensor: torch.Tensor) -> bool:
    if wraps_other_tensors(tensor) or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return bool((tensor.is_cpu or tensor.is_cuda) and tensor.numel())
