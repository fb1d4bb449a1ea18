"""The one deadline of a run."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# A hang may use up the whole time-out. The later steps then end this many seconds after it.
FACTS_GRACE = 0.5
CROSS_CHECK_GRACE = 2.2
COLLECTIVES_GRACE = 3.0
VERDICT_GRACE = 3.7
PRINT_GRACE = 4.0
TRANSIT = 0.4  # for a rank's result to reach rank 0


class Clock:
    def __init__(self, seconds: float) -> None:
        self._start = time.monotonic()
        self._deadline = self._start + seconds

    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def left(self, grace: float = 0.0) -> float:
        return self._deadline + grace - time.monotonic()

    def shorten(self, seconds_left: float) -> None:
        """Ranks start at different times, and all must be done by the earliest deadline."""
        self._deadline = min(self._deadline, time.monotonic() + seconds_left)

    def wait(self, poll: Callable[[], T], grace: float = 0.0, at_most: float = math.inf) -> T:
        """Calls `poll` until its result is true or time is up, and returns the last result."""
        give_up = time.monotonic() + at_most
        pause = 0.005
        while not (result := poll()):
            left = min(self.left(grace), give_up - time.monotonic())
            if left <= 0:
                break
            time.sleep(min(pause, left))
            pause = min(pause * 1.5, 0.1)
        return result
