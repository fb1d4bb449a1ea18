"""Sees calls on a GPU end, and times them, by CUDA events. It never waits for the GPU.

Launches run ahead of the GPU, so the host's waits say nothing. A span is the time for which a
stream is held up by calls: from before to after a synchronous one, or a wait for others. The
program's threads only record events on their own streams, and one thread reads them later.
"""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Sequence
from typing import Any

import torch

from commcheck._base import clock, log, start_thread, timings
from commcheck._guard.diagnose.waits import Waiting, Waits
from commcheck._guard.stragglers.driver import EventReader
from commcheck._native.guard import Entry, State, StepClock
from commcheck._torch.interception import is_capturing

_KEPT = 64  # steps
_TIMED_A_SECOND = 400  # spans; beyond that, only some steps are timed
_MOST_UNTIMED, _MOST_SPANS = 256, 4096  # that are unread


@dataclasses.dataclass(slots=True)
class GpuSpan:
    step: int
    timed: bool  # whether all spans of its step are
    start: Any  # None in an untimed step, but for the first span
    end: Any = None
    entries: Sequence[Entry] = ()  # the calls that have finished at its end
    reached: float = 0.0  # when the GPU was first seen in it


class GpuTimer:
    def __init__(self, steps: StepClock, waits: Waits) -> None:
        self.device: int | None = None  # the first that a call uses; others are not followed
        self.timed_steps: collections.deque[tuple[int, float, float]] = collections.deque(
            maxlen=_KEPT
        )
        self.behind: Entry | None = None  # a call that the GPU has long been kept from reaching
        self._steps = steps
        self._waits = waits
        self._reader: EventReader | None = None
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._stop = threading.Event()
        self._spans: collections.deque[GpuSpan] = collections.deque()
        self._spare: list[Any] = []  # events; destroying one can block
        self._step, self._step_began, self._spans_in_step = -1, 0.0, 0
        self._stride, self._timed = 1, False
        self._incomplete: collections.deque[int] = collections.deque(maxlen=_KEPT)  # steps
        self._progressed = 0.0
        self._first: GpuSpan | None = None  # of the step that is being read
        self._held: list[tuple[float, float]] = []  # its spans, in seconds from the first

    def is_in_use(self) -> bool:
        return self._step >= max(self._steps.number - _KEPT, 0)

    def begin(self) -> GpuSpan | None:
        if self._stop.is_set() or self.device is None or is_capturing():
            return None
        if is_first := self._steps.number != self._step:
            self._begin_step()
        self._spans_in_step += 1
        if len(self._spans) >= (_MOST_SPANS if self._timed else _MOST_UNTIMED):
            if self._timed:
                self._incomplete.append(self._step)
            self._timed = False
            return None
        return GpuSpan(self._step, self._timed, self._record() if self._timed or is_first else None)

    def end(self, span: GpuSpan | None, entries: Sequence[Entry] = ()) -> None:
        if span is not None and not is_capturing():
            span.entries, span.end = entries, self._record()
            if not self._stop.is_set():
                self._spans.append(span)

    def discard(self, span: GpuSpan | None) -> None:
        if span is not None and span.start is not None:
            self._spare.append(span.start)

    def close(self) -> None:
        self._stop.set()
        if self._thread is not None:
            self._thread.join(timings.thread_at_exit)

    def _begin_step(self) -> None:
        """Strides are powers of two, so that ranks with different ones share timed steps."""
        now = clock.now()
        allowed = max((now - self._step_began) * _TIMED_A_SECOND * self._stride, 1)
        if self._spans_in_step > allowed:
            self._stride = min(2 * self._stride, 1024)
        elif self._spans_in_step < allowed / 4:
            self._stride = max(self._stride // 2, 1)
        self._step, self._step_began, self._spans_in_step = self._steps.number, now, 0
        self._timed = self._step % self._stride == 0

    def _record(self) -> Any:
        try:
            try:
                event = self._spare.pop()
            except IndexError:
                event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self.device))
            if self._reader is None:
                self._start_reading()
            return event
        except (OSError, RuntimeError) as error:  # the program will meet it too, if it matters
            self._give_up(error)
            return None

    def _start_reading(self) -> None:
        with self._starting, torch.cuda.device(self.device):
            if self._reader is None:
                self._reader = EventReader()
                self._thread = start_thread(self._run, self._reader)

    def _give_up(self, error: Exception) -> None:
        self._stop.set()
        log.logger.debug("commcheck: calls on the GPU are no longer timed: %s", error)

    def _run(self, reader: EventReader) -> None:
        try:
            reader.enter_thread()
            while not self._stop.wait(timings.monitor_interval):
                self._read(reader)
        except OSError as error:
            self._give_up(error)
        finally:
            self._waits.on_gpu = self.behind = None
            for entry in (entry for span in self._spans.copy() for entry in span.entries):
                if entry.state is State.PENDING:
                    entry.state = State.UNSEEN

    def _read(self, reader: EventReader) -> None:
        spans = self._spans
        while spans and reader.has_happened(spans[0].end):
            span = spans.popleft()
            self._progressed = clock.now()
            for entry in span.entries:
                # An aborted call ends too, so that of a call in doubt shows nothing.
                if entry.state in (State.PENDING, State.UNSEEN) and not entry.fault:
                    entry.state = State.DONE
            self._time(reader, span)
        self._waits.on_gpu, self.behind = self._find_stall(reader)

    def _find_stall(self, reader: EventReader) -> tuple[Waiting | None, Entry | None]:
        """The call that the GPU is stuck in, or else the one that it is stuck before."""
        now = clock.now()
        if not self._spans or now < self._progressed + timings.first_question:
            return None, None
        spans = [span for span in self._spans.copy() if span.entries]
        if not spans:
            return None, None
        oldest = spans[0]
        if oldest.start is not None and not reader.has_happened(oldest.start):
            since = max(self._progressed, oldest.entries[0].started)
            return None, oldest.entries[0] if now >= since + timings.stuck_on_gpu else None
        if reader.has_happened(oldest.end):
            return None, None
        oldest.reached = oldest.reached or now
        if now < oldest.reached + timings.stuck_on_gpu:
            return None, None
        stuck = oldest.entries[-1]
        for span in spans:  # the calls of a group run in order
            last = span.entries[-1]
            is_later = last.sequence is stuck.sequence and last.number >= stuck.number
            if is_later and last.state is State.UNSEEN:
                last.state = State.PENDING
        return Waiting(stuck, oldest.reached), None

    def _time(self, reader: EventReader, span: GpuSpan) -> None:
        first = self._first
        if span.start is not None and (first is None or first.step != span.step):
            if first is not None:
                is_whole = first.timed and first.step not in self._incomplete.copy()
                if is_whole and span.step == first.step + 1:
                    length = reader.seconds_between(first.start, span.start)
                    self.timed_steps.append((first.step, length, _covered(self._held, length)))
                self._spare.append(first.start)
            first = self._first = span
            self._held = []
        if first is not None and first.step == span.step:
            first.timed = first.timed and len(self._held) < _MOST_SPANS
            if first.timed and span.timed:
                start, end = (
                    reader.seconds_between(first.start, e) for e in (span.start, span.end)
                )
                self._held.append((start, end))
        if span is not first:
            self.discard(span)
        self._spare.append(span.end)


def _covered(spans: list[tuple[float, float]], length: float) -> float:
    """The seconds from 0 to `length` that lie in any span. Those of two streams may overlap."""
    total = reached = 0.0
    for start, end in sorted(spans):
        end = min(end, length)
        total += max(end - max(start, reached), 0.0)
        reached = max(reached, end)
    return total
