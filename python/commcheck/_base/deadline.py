"""The end of a wait, on a clock that stands still while the process is suspended."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from commcheck._base import clock

T = TypeVar("T")


class Deadline:
    __slots__ = ("end", "start")

    def __init__(self, seconds: float, start: float | None = None) -> None:
        self.start = clock.now() if start is None else start
        self.end = self.start + seconds

    @property
    def elapsed(self) -> float:
        return clock.now() - self.start

    @property
    def remaining(self) -> float:
        return max(0.0, self.end - clock.now())

    @property
    def expired(self) -> bool:
        return clock.now() >= self.end

    def extended(self, seconds: float) -> "Deadline":
        return Deadline(self.end - self.start + seconds, self.start)

    def capped(self, seconds: float) -> "Deadline":
        """This deadline, or `seconds` from now if that is sooner."""
        return Deadline(min(self.remaining, seconds))

    def attempts(self, pause: float = 0.005, longest_pause: float = 0.0) -> Iterator[None]:
        """Yields at once, and after each pause until time is up. Pauses grow to the longest."""
        yield
        while remaining := self.remaining:
            time.sleep(min(pause, remaining))
            pause = max(pause, min(pause * 1.5, longest_pause))
            yield

    def poll(self, look: Callable[[], T], pause: float = 0.005, longest_pause: float = 0.0) -> T:
        """The first result of `look` that is true, or else its last."""
        for _ in self.attempts(pause, longest_pause):
            if result := look():
                break
        return result

    def wait(self, done: Callable[[float], bool], interval: float = 0.1) -> bool:
        """Calls `done(seconds)`, which may block for that long, until it is true or time is up."""
        while not done(min(interval, self.remaining)):
            if self.expired:
                return False
        return True
