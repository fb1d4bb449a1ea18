"""The one deadline of a run."""

import math
from collections.abc import Callable
from typing import TypeVar

from commcheck._base import Deadline, clock

T = TypeVar("T")

# A hang may use up the whole time-out. The later steps then end this many seconds after it.
FACTS_GRACE = 0.5
CROSS_CHECK_GRACE = 2.2
COLLECTIVES_GRACE = 3.0
VERDICT_GRACE = 3.7
PRINT_GRACE = 4.0
TRANSIT = 0.4  # for a rank's result to reach rank 0


class RunDeadline(Deadline):
    """Another thread may shorten it during a wait."""

    def left(self, grace: float = 0.0) -> float:
        """Negative once it has passed, so that other ranks can take it over exactly."""
        return self.end + grace - clock.now()

    def shorten(self, seconds_left: float) -> None:
        """Ranks start at different times, and all must be done by the earliest deadline."""
        self.end = min(self.end, clock.now() + seconds_left)

    def wait_for(self, look: Callable[[], T], grace: float = 0.0, at_most: float = math.inf) -> T:
        """The first result of `look` that is true, or else its last."""
        for _ in self.extended(grace).capped(at_most).attempts(longest_pause=0.1):
            if (result := look()) or self.left(grace) <= 0:
                break
        return result
