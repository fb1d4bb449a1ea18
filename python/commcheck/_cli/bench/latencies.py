"""Latency statistics in bounded memory, however long a soak lasts."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class RankSummary(NamedTuple):
    """One rank's figures for one case. Times are in microseconds."""

    iterations: int
    p25: float
    median: float
    p99: float
    worst: float
    mean: float
    wrong: int
    caught: int


@dataclass
class Latencies:
    wrong: int = 0
    caught: int = 0
    """Checked calls that raised CorruptionError."""
    _times: Counter[float] = field(default_factory=Counter)

    def add_times(self, microseconds: Iterable[float]) -> None:
        self._times.update(float(f"{time:.4g}") for time in microseconds)

    def merge(self, other: "Latencies") -> None:
        self.wrong += other.wrong
        self.caught += other.caught
        self._times += other._times

    def summary(self) -> RankSummary:
        count = self._times.total()
        if not count:
            return RankSummary(0, 0.0, 0.0, 0.0, 0.0, 0.0, self.wrong, self.caught)
        times = sorted(self._times)
        reached = list(itertools.accumulate(self._times[time] for time in times))

        def nth(position: int) -> float:
            return next(time for time, seen in zip(times, reached, strict=True) if seen >= position)

        median = (nth((count + 1) // 2) + nth(count // 2 + 1)) / 2
        mean = sum(time * repeats for time, repeats in self._times.items()) / count
        p25, p99 = (nth(math.ceil(count * percent / 100)) for percent in (25, 99))
        return RankSummary(count, p25, median, p99, times[-1], mean, self.wrong, self.caught)
