"""Test data that differs by rank, position and iteration, and whose right value any rank knows.

A buffer repeats a window into a random table. The period is prime, so data that lands a chunk or
a slot away from its place does not match. The window moves with the rank and the iteration.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from commcheck._buffers import host
from commcheck._cli.bench.catalog import DataType

PERIOD = 65521
_RANK_SHIFT = 263
_ITERATION_SHIFT = 7919

_INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COMBINE = {"sum": np.add, "avg": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class DataPattern:
    table: torch.Tensor
    """Whole periods, enough for any window of any rank."""
    tolerance: float = 0.0

    def fill(self, buffer: torch.Tensor, iteration: int, rank: int = 0) -> torch.Tensor:
        for part, expected in self._pieces(buffer, iteration, rank, 0):
            _bits(part).copy_(_bits(expected))
        return buffer

    def count_wrong(
        self, buffer: torch.Tensor, iteration: int, rank: int = 0, start: int = 0
    ) -> int:
        """Compares with `rank`'s data from element `start` on. Further rows are further ranks."""
        wrong = 0
        for part, expected in self._pieces(buffer, iteration, rank, start):
            if self.tolerance:
                differs = ~torch.isclose(part, expected, rtol=self.tolerance, atol=0)
            else:
                differs = _bits(part) != _bits(expected)
            wrong += int(torch.count_nonzero(differs))
        return wrong

    def _pieces(
        self, buffer: torch.Tensor, iteration: int, rank: int, start: int
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The buffer's whole periods and its tail, each beside the values that belong there."""
        rows = buffer if buffer.dim() == 2 else buffer.unsqueeze(0)
        ranks, count = rows.shape
        periods, tail = divmod(count, PERIOD)
        offset = (iteration * _ITERATION_SHIFT + rank * _RANK_SHIFT + start) % PERIOD
        pieces = []
        if periods:
            body = rows[:, : count - tail].unflatten(1, (periods, PERIOD))
            pieces.append((body, self.table.as_strided(body.shape, (_RANK_SHIFT, 0, 1), offset)))
        if tail:
            rest = rows[:, count - tail :]
            pieces.append((rest, self.table.as_strided((ranks, tail), (_RANK_SHIFT, 1), offset)))
        return pieces


def _as_tensor(values: NDArray[Any]) -> torch.Tensor:
    tensor: torch.Tensor = host.as_tensor(host.flatten(values))
    return tensor.view(getattr(torch, values.dtype.name))


def for_moving(datatype: DataType, ranks: int, device: torch.device) -> DataPattern:
    """Random bits, so that every bit of an element is exercised."""
    raw = _random(0).view(np.uint8)[: PERIOD * datatype.itemsize]
    period = host.as_tensor(raw).view(getattr(torch, datatype.torch_name))
    return DataPattern(_repeated(period, ranks, device))


def for_reducing(
    datatype: DataType, op: str, rank: int, ranks: int, device: torch.device
) -> tuple[DataPattern, DataPattern]:
    """This rank's contribution, and the result."""
    dtype = getattr(torch, datatype.torch_name)
    total = contribution(datatype, op, 0, ranks)
    for other in range(1, ranks):
        total = _COMBINE[op](total, contribution(datatype, op, other, ranks))
    tolerance = 0.0
    if op == "avg" and datatype.floating:
        total = total / ranks
        if ranks.bit_count() > 1:  # 1/ranks is inexact, and NCCL multiplies by it before it adds
            tolerance = torch.finfo(dtype).eps * (_contributors(datatype, op, ranks) + 2) / 2
    elif op == "avg":
        total = total // ranks
    own, result = (
        _repeated(_as_tensor(values).to(dtype), 1, device)
        for values in (contribution(datatype, op, rank, ranks), total)
    )
    return DataPattern(own), DataPattern(result, tolerance)


def contribution(datatype: DataType, op: str, rank: int, ranks: int) -> NDArray[Any]:
    """Whole numbers so small that every partial result is exact, in whichever order it is formed.

    Where a narrow type has no room for all ranks, they take turns by position, and the others
    give the neutral element.
    """
    contributors = _contributors(datatype, op, ranks)
    largest = {"prod": 3, "max": datatype.exact_up_to, "min": datatype.exact_up_to}.get(
        op, datatype.exact_up_to // contributors
    )
    values = (_random(1 + rank) % np.uint64(largest)).astype(np.int64) + 1
    takes_part = (np.arange(PERIOD) + rank) % ranks < contributors
    return np.where(takes_part, values, 1 if op == "prod" else 0)


def _contributors(datatype: DataType, op: str, ranks: int) -> int:
    room = {"prod": 4, "max": ranks, "min": ranks}.get(op, math.isqrt(datatype.exact_up_to))
    return min(ranks, room)


def _random(seed: int) -> NDArray[np.uint64]:
    """PCG64's raw stream is the same in every NumPy release and on every host."""
    return np.random.PCG64(seed).random_raw(PERIOD)


def _repeated(period: torch.Tensor, ranks: int, device: torch.device) -> torch.Tensor:
    return period.repeat(3 + ranks * _RANK_SHIFT // PERIOD).to(device)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGER_OF_WIDTH[tensor.element_size()])
