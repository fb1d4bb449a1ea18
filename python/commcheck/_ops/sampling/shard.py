"""What one rank knows about the samples that it was dealt."""

from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Indices: TypeAlias = NDArray[np.int64]


@dataclass
class Shard:
    results: int
    indices: Indices | None  # None where another rank dispatched them
    size: int | None = None  # of the data set
    batch_size: int = 1  # the largest
    padding: int = 0  # the most samples that known samplers repeat, over all ranks
    custom: bool = True  # whether anything else may have repeated samples
    dispatched: dict[int, Indices] = field(default_factory=dict)  # by global rank


class UnknownOrderError(ValueError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"cannot know the order of the samples: {reason}. Have the data set return each "
            "sample's index, and pass this rank's indices"
        )
