"""One rank's buffers and test data."""

import math

import torch

from commcheck._cli.bench import patterns
from commcheck._cli.bench.catalog import DATATYPES
from commcheck._cli.bench.join import Team
from commcheck._cli.bench.patterns import Pattern

_ALIGNMENT = 256


class Workspace:
    """Buffers are cut from one block, so that no timed call pays for fresh pages."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self._block = torch.empty(0, dtype=torch.uint8, device=team.device)
        self._used = 0
        self._moving: dict[str, Pattern] = {}
        self._reducing: dict[tuple[str, str], tuple[Pattern, Pattern]] = {}

    def reset(self, buffers: int, size_bytes: int) -> None:
        """Forgets the buffers handed out, and makes room for so many of this size."""
        needed = buffers * (size_bytes + _ALIGNMENT)
        if needed > len(self._block):
            self._block = self._block.new_empty(0)  # frees the old block first
            if self.team.on_gpu:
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

    def moving(self, dtype: str) -> Pattern:
        if dtype not in self._moving:
            team = self.team
            self._moving[dtype] = patterns.for_moving(DATATYPES[dtype], team.size, team.device)
        return self._moving[dtype]

    def reducing(self, dtype: str, op: str) -> tuple[Pattern, Pattern]:
        if (dtype, op) not in self._reducing:
            team = self.team
            self._reducing[dtype, op] = patterns.for_reducing(
                DATATYPES[dtype], op, team.rank, team.size, team.device
            )
        return self._reducing[dtype, op]
