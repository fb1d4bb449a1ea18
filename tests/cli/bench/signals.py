"""Lets a time-out start at an event, so that a slow start cannot use it up."""

import time

from commcheck._base.deadline import Deadline


def count_time_from(module, *markers):
    """In this process, the module's deadlines stand still until all these files exist."""

    class HeldDeadline(Deadline):
        @property
        def elapsed(self):
            if not all(marker.exists() for marker in markers):
                return 0.0
            return min(super().elapsed, time.time() - max(m.stat().st_mtime for m in markers))

        @property
        def expired(self):
            return self.elapsed >= self.end - self.start

    module.Deadline = HeldDeadline


def touch_after(owner, name, marker):
    real = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (real(*arguments), marker.touch())[0])
