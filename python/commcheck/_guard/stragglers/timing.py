"""One rank's part: times the waits that no route does, and tells others of its steps."""

from __future__ import annotations

import collections
import contextlib
import functools
import statistics
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from commcheck._base import clock, timings
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.diagnose.works import Works
from commcheck._guard.model.descriptions import Description
from commcheck._guard.model.journal import CallSequence, Journal, Kind
from commcheck._guard.model.sites import Site
from commcheck._guard.stragglers.detector import Detector
from commcheck._guard.stragglers.gpu_timer import GpuSpan, GpuTimer
from commcheck._guard.stragglers.profiler import Profiler
from commcheck._native.guard import Entry, Route
from commcheck._protocol import Pace
from commcheck._torch.interception import (
    Dispatched,
    around_end_of_backward,
    backward_pass,
    is_coalescing,
    returns_work_to_python,
)

if TYPE_CHECKING:
    from torch.distributed import Work

_REGULAR = 8  # calls, after which a group or a link is part of the program's steps
_MOST_BUCKETS = 4096


class StepTiming:
    def __init__(
        self,
        shared: SharedState,
        journal: Journal,
        works: Works,
        contained: Callable[..., Callable[..., None]],
    ) -> None:
        self._shared = shared
        self._journal = journal
        self._steps = works.steps
        self._contained = contained
        self._gpu = GpuTimer(works.steps, works.waits)
        self._profiler = Profiler(works.steps)
        is_first = shared.watcher.rank == 0
        self._detector = Detector(shared, works.steps, self._pace) if is_first else None
        self._symmetric = weakref.WeakSet[CallSequence]()  # those with a call that has no root
        self._local = threading.local()  # the span of a launch
        self._pass = -1  # the last backward pass whose end is timed
        self._buckets: list[Entry] = []  # the calls that DDP waits for there
        self._launched: tuple[Work, Entry, float] | None = None  # until the program has the work
        self._unawaited: weakref.WeakKeyDictionary[Work, Entry] = weakref.WeakKeyDictionary()

    def plan(
        self,
        route: Route,
        call: Dispatched,
        site: Site,
        sequence: CallSequence,
        description: Description,
    ) -> None:
        if description.fields.get("root") is None:
            self._symmetric.add(sequence)
        device = (call.inputs or call.outputs)[0].device
        if device.type != "cuda":
            return
        if self._gpu.device is None:
            self._gpu.device = device.index
        if device.index == self._gpu.device:
            of_ddp = site.from_autograd and call.call == "all_reduce"
            after = self._after_bucket if of_ddp else self._after_launch
            before = functools.partial(
                self._before_launch, call.synchronous, weakref.ref(call.group)
            )
            route.before_launch = self._contained(before)
            route.after_launch = self._contained(after, returns_work_to_python())

    @contextlib.contextmanager
    def waiting(self, work: Work | None = None) -> Iterator[None]:
        """For a wait whose work the guard does not follow."""
        self._let_go()
        entry = None if work is None else self._unawaited.pop(work, None)
        span = self._gpu.begin()
        self._steps.begin_wait()
        try:
            yield
        finally:
            self._steps.end_wait()
        self._gpu.end(span, [entry] if entry else ())

    def time_end_of_backward(self) -> None:
        """DDP waits there in C++, for its own calls and for the futures of a communication hook."""
        if (current := backward_pass()) in (-1, self._pass):
            return
        self._pass = current
        buckets = self._buckets = []
        spans: list[GpuSpan | None] = [None]

        def before() -> None:
            spans[0] = self._gpu.begin()
            self._steps.begin_wait()

        def after() -> None:
            self._steps.end_wait()
            self._gpu.end(spans[0], buckets)

        around_end_of_backward(self._contained(before), self._contained(after))

    def answer(self, question: dict[str, Any], answer: dict[str, Any]) -> None:
        if "profile" in question or "record" in question or not question:
            answer["pace"] = self._pace(question.get("profile"))
        if entry := self._gpu.behind:
            # To the other ranks, it is as if the call had not been made.
            for numbering, counts in answer["counts"].items():
                if numbering.startswith("guard") and entry.sequence.name in counts:
                    counts[entry.sequence.name] = entry.number - 1
            answer["wait"] = None
            answer["guard"]["gpu_behind"] = True

    def tick(self) -> None:
        if (launched := self._launched) and clock.now() > launched[2] + timings.work_handover:
            self._let_go()
        if self._detector and self._shared.run:
            self._detector.tick()

    def close(self, healthy: bool) -> None:
        try:
            if self._detector and self._shared.run and healthy:
                self._detector.close()
        finally:
            self._profiler.close()
            self._gpu.close()
            self._launched = None

    def _before_launch(self, synchronous: bool, group: Callable[[], Any], _: Entry) -> None:
        self._local.span = self._gpu.begin() if synchronous and not is_coalescing(group()) else None

    def _after_launch(self, to_python: bool, entry: Entry, work: Work | None) -> None:
        if work is None:  # it runs on the current stream
            self._gpu.end(self._local.span, [entry])
            return
        self._gpu.end(self._local.span)
        if to_python:
            self._let_go()
            self._launched = work, entry, clock.now()

    def _after_bucket(self, _: bool, entry: Entry, work: Work | None) -> None:
        if work is None or backward_pass() == -1:
            return self._after_launch(False, entry, work)
        self._gpu.end(self._local.span)
        self.time_end_of_backward()
        if len(self._buckets) < _MOST_BUCKETS:
            self._buckets.append(entry)

    def _let_go(self) -> None:
        """A work holds its tensors, whose memory must be free as soon as without the guard."""
        launched, self._launched = self._launched, None
        if launched:
            self._unawaited[launched[0]] = launched[1]

    def _pace(self, profile: int | None) -> Pace:
        steps = self._steps.latest()
        on_gpu = self._gpu.is_in_use()
        if on_gpu:
            delays = {number: delayed for number, _, _, delayed, _ in steps}
            steps = [
                (*each, delays.get(each[0], 0.0), 0.0) for each in self._gpu.timed_steps.copy()
            ]
        if profile and steps:
            # Each GPU's backward pass has a thread of its own.
            thread = (threading.main_thread().ident or 0) if on_gpu else self._steps.thread
            self._profiler.start(profile, thread, statistics.median(step[1] for step in steps))
        elif profile == 0:
            self._profiler.stop()
        groups, links = self._relations()
        return Pace(
            steps=[[number, *(round(each * 1e6) for each in times)] for number, *times in steps],
            on_gpu=on_gpu,
            groups=groups,
            links=links,
            profile=self._profiler.result(),
            causes=list(self._detector.causes.copy().items()) if self._detector else [],
        )

    def _relations(self) -> tuple[list[str], list[str]]:
        groups, calls = [], collections.Counter[str]()
        for each in self._journal.sequences.copy().values():
            if each in self._symmetric and each.count >= _REGULAR:
                groups.append(each.name)
            elif each.kind in (Kind.COLLECTIVES, Kind.MESSAGES) and len(each.ranks) == 2:
                # Some pipelines pass their tensors on by broadcasts in pairs.
                calls["{}-{}".format(*sorted(each.ranks))] += each.count
        return groups, [link for link, count in calls.items() if count >= _REGULAR]
