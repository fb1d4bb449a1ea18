"""Samples where a rank spends its own time. It runs only while some rank is under suspicion."""

from __future__ import annotations

import collections
import contextlib
import gc
import linecache
import os
import random
import re
import threading
import traceback
from types import FrameType

from commcheck._base import Deadline, NoThread, clip, frame_of, start_thread, timings
from commcheck._guard.diagnose.waits import is_in_guard
from commcheck._guard.model.sites import is_users
from commcheck._native.guard import StepClock

# Each place begins with its kind.
LINE, LOADER, COLLECTOR, UNSEEN_WAIT = "at ", "in a DataLoader", "in garbage collection", "waiting"

_MOST_STEPS = 48
_SAMPLES_A_STEP = 20
_MOST_PLACES = 1024
_REPORTED = 12
_LOADER_FILE = os.path.join("utils", "data", "dataloader.py")
# Checked calls, futures and functional collectives.
_WAITING_FILES = re.compile(r"commcheck/_ops/|torch/(futures/|distributed/_functional_collectives)")
_WAITING_LINE = re.compile(r"(fut|work|handle|req)\w*(\(\))?\.wait\(|wait_(all|tensor)\(", re.I)


class Profiler:
    def __init__(self, steps: StepClock) -> None:
        self._steps = steps
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()
        self._round = 0
        self._whole_steps: tuple[int, dict[str, float]] = 0, {}
        self._closed = False

    def start(self, number: int, thread: int, step_length: float) -> None:
        """Begins round `number`, unless that has begun."""
        if number == self._round or self._closed:
            return
        self.stop()
        self._round, self._stop = number, threading.Event()
        self._whole_steps = 0, {}
        interval = min(max(step_length / _SAMPLES_A_STEP, 0.002), 0.05)
        with contextlib.suppress(NoThread):
            self._thread = start_thread(self._run, thread, interval, self._stop)

    def stop(self) -> None:
        self._stop.set()
        if thread := self._thread:
            thread.join(timings.thread_at_exit)

    def close(self) -> None:
        self._closed = True
        self.stop()

    def result(self) -> tuple[int, dict[str, float]]:
        """The number of steps seen, and the seconds a step at the main places."""
        steps, seconds = self._whole_steps
        main = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_REPORTED]
        return steps, {place: round(seconds[place] / steps, 6) for place in main}

    def _run(self, thread: int, interval: float, stop: threading.Event) -> None:
        steps, samples = self._steps, _Samples()
        deadline, first = Deadline(timings.longest_profile), steps.number + 1
        number, place, before, collected = first, "", steps.own_time(), steps.collected
        gc.callbacks.append(callback := steps.note_collection)
        try:
            # At random times, which no rhythm of the program's can match.
            while not stop.wait(_random.uniform(0.5, 1.5) * interval) and not deadline.expired:
                if not steps.is_waiting():
                    place = _place(frame_of(thread))
                now, all_collected = steps.own_time(), steps.collected
                if place and steps.number >= first:
                    # A collection holds the GIL, so no sample falls within it.
                    samples.seconds[COLLECTOR] += all_collected - collected
                    samples.add(place, now - before - (all_collected - collected))
                before, collected = now, all_collected
                if steps.number > number:
                    number = steps.number
                    self._whole_steps = number - first, dict(samples.seconds)
                    if number - first >= _MOST_STEPS:
                        return
        finally:
            with contextlib.suppress(ValueError):
                gc.callbacks.remove(callback)


class _Samples:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)  # by place
        self._recent: collections.deque[tuple[str, float]] = collections.deque(maxlen=64)

    def add(self, place: str, seconds: float) -> None:
        """Negative `seconds` are taken from the last samples: the thread then had no CPU."""
        while seconds < 0 and self._recent:
            place, added = self._recent.pop()
            self.seconds[place] -= added
            seconds += added
        if seconds > 0 and (place in self.seconds or len(self.seconds) < _MOST_PLACES):
            self.seconds[place] += seconds
            self._recent.append((place, seconds))


_random = random.Random()  # the program's own numbers must stay as they are


def _place(innermost: FrameType | None) -> str:
    if innermost is None:
        return ""
    stack = [(frame.f_code, line or 0) for frame, line in traceback.walk_stack(innermost)]
    files = [code.co_filename for code, _ in stack]
    if _WAITING_FILES.search(" ".join(files[: 12 if is_in_guard(innermost) else 2])):
        return UNSEEN_WAIT
    if _WAITING_LINE.search(linecache.getline(files[0], stack[0][1])):
        return UNSEEN_WAIT
    loader = max((i for i, file in enumerate(files) if file.endswith(_LOADER_FILE)), default=-1)
    outside = stack[loader + 1 :] or stack
    code, line = next((each for each in outside if is_users[each[0].co_filename]), outside[0])
    site = f"{os.path.basename(code.co_filename)}:{line}"
    if code.co_name != "<module>":
        site += f" ({code.co_name})"
    return clip(f"{LOADER}, {LINE}{site}" if loader >= 0 else f"{LINE}{site}", 160)
