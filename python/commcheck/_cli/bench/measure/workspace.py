"""One rank's buffers and test data."""

import functools
import math

import torch

from commcheck._cli.bench.catalog import DATATYPES
from commcheck._cli.bench.measure import patterns
from commcheck._cli.bench.measure.join import BenchGroup

_ALIGNMENT = 256


class Workspace:
    """Buffers are cut from one block, so that no timed call pays for fresh pages."""

    def __init__(self, group: BenchGroup) -> None:
        self.group, size, device = group, group.size, group.device
        self._block = torch.empty(0, dtype=torch.uint8, device=device)
        self._used = 0
        self.moving = functools.cache(
            lambda dtype: patterns.for_moving(DATATYPES[dtype], size, device)
        )
        self.reducing = functools.cache(
            lambda dtype, op: patterns.for_reducing(DATATYPES[dtype], op, group.rank, size, device)
        )

    def reset(self, buffers: int, size_bytes: int) -> None:
        """Forgets the buffers handed out, and makes room for so many of this size."""
        needed = buffers * (size_bytes + _ALIGNMENT)
        if needed > len(self._block):
            self._block = self._block.new_empty(0)  # frees the old block first
            if self.group.on_gpu:
                torch.cuda.empty_cache()  # NCCL cannot allocate what torch has cached
            self._block = self._block.new_empty(needed)
        self._used = 0

    def empty(self, dtype: str, *shape: int) -> torch.Tensor:
        datatype = DATATYPES[dtype]
        size = math.prod(shape) * datatype.itemsize
        raw = self._block[self._used : self._used + size]
        self._used += size + -size % _ALIGNMENT
        return raw.view(getattr(torch, datatype.torch_name)).view(shape)

    def blank(self, dtype: str, *shape: int) -> torch.Tensor:
        """A destination that holds no earlier result."""
        return self.empty(dtype, *shape).zero_()
