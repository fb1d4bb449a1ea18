"""Takes up what a GPU has read, once it has, so that no thread of the program waits for it."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable

from commcheck._base import Deadline, Future, timings

_PAUSE = 0.02
_MOST_WAITING = 4096


class Collector:
    def __init__(self) -> None:
        self._steps: collections.deque[Callable[[], bool]] = collections.deque()
        self._lock = threading.Lock()
        self._running = False

    def add(self, step: Callable[[], bool]) -> None:
        """`step` is tried until it returns True, after those before it. It must not raise."""
        with self._lock:
            if len(self._steps) < _MOST_WAITING:
                self._steps.append(step)
            if not self._running:
                self._running = Future(self._run, deferred=True).has_thread

    def close(self) -> None:
        """Gives the GPU a moment for the last calls."""
        Deadline(timings.thread_at_exit).poll(lambda: not self._running)
        with self._lock:
            self._steps = collections.deque()

    def _run(self) -> None:
        while True:
            with self._lock:
                if not (steps := self._steps):
                    self._running = False
                    return
            time.sleep(_PAUSE)
            while steps and steps is self._steps and steps[0]():
                steps.popleft()
