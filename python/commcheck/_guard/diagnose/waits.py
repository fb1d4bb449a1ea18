"""What this rank waits for, and how firmly: its part in the diagnosis of a stall."""

from __future__ import annotations

import collections
import contextlib
import linecache
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from commcheck._base import clock, frame_of, main_frame, on_main_thread, stacks, timings
from commcheck._guard.model.journal import Journal, Kind, is_given_up, title
from commcheck._native.guard import Entry, Followed, State, StepClock
from commcheck._status import Certainty, Wait
from commcheck._torch.interception import may_wait_for_collective, runs_rpc

# The threads that these packages start never make a collective call.
_BYSTANDERS = ("commcheck.", "multiprocessing.queues", "torch.utils.data._utils", "tqdm._monitor")
_WAITING_LINE = re.compile(r"\bwait(_all|_tensor)?\(")


class Waiting(NamedTuple):
    entry: Entry
    since: float
    last: float = math.inf  # when the program was last seen at it


class Waits:
    """Only the main thread's waits count: another may listen for a message all day."""

    def __init__(
        self, rank: int, journal: Journal, followed: dict[int, Followed], steps: StepClock
    ) -> None:
        self.current: Waiting | None = None  # with no time limit of the program's
        self.unconfirmed: Sequence[Entry] = ()  # calls that some rank is not known to have made
        self.on_gpu: Waiting | None = None  # the call that the GPU is seen to be stuck in
        # The keys of their latest waits. The monitor may still be looking into one that has ended.
        self.on_other_threads: collections.deque[int] = collections.deque(maxlen=256)
        self.has_callbacks = False  # they run on the backend's threads, and may make calls
        self._polled: Waiting | None = None
        self._failed: Waiting | None = None
        self._rank = rank
        self._journal = journal
        self._followed = followed
        self._steps = steps

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        """This time goes to other ranks, and is not this rank's own."""
        self._steps.begin_wait()
        try:
            yield
        finally:
            self._steps.end_wait()

    @contextlib.contextmanager
    def awaiting(self, entry: Entry) -> Iterator[None]:
        if not on_main_thread():
            self.note_thread(entry)
            yield
            return
        self.current = Waiting(entry, clock.now())
        try:
            with self.timed():
                yield
        finally:
            self.current = None

    def note_thread(self, entry: Entry) -> None:
        """For a thread of the program's that waits for the call, or has its error."""
        if not on_main_thread():
            self.on_other_threads.append(entry.key)

    def note_poll(self, entry: Entry) -> None:
        """Of several calls that are polled in turn, the first is kept."""
        now, polled = clock.now(), self.polled()
        if polled is None or polled.entry.key == entry.key:
            self._polled = Waiting(entry, polled.since if polled else now, now)

    def note_failure(self, entry: Entry) -> None:
        """Peers fail with it, and must not take this rank for the cause."""
        if not is_given_up(entry):
            self._failed = Waiting(entry, entry.started, clock.now())

    def is_unheeded(self, entry: Entry) -> bool:
        """Whether it is a barrier whose handle is dropped. Nothing depends on how that ends."""
        if entry.description.fields["call"] != "barrier" or self.has_callbacks:
            return False
        own = [each for each in self._followed.copy().values() if each.entry.key == entry.key]
        return entry.site.direct and any(map(has_no_handle, own))

    def polled(self) -> Waiting | None:
        polled = _if_recent(self._polled)
        is_over = not polled or polled.entry.state is State.DONE or is_given_up(polled.entry)
        return None if is_over else polled

    def blocked(self) -> Waiting | None:
        """The call that the main thread is in, in Python or in C++."""
        if current := self.current:
            return current
        frame = main_frame()
        if frame is None or not (is_in_guard(frame) or may_wait_for_collective(frame)):
            return None
        entries = [each.entry for each in self._followed.copy().values() if not each.opaque]
        pending = [e for e in [*entries, *self._journal.latest(1)] if e.state is State.PENDING]
        return next(
            (Waiting(each, each.started) for each in pending if not is_given_up(each)), None
        )

    def describe(
        self, numbering: str, may_be_certain: bool, posted: Callable[[int], Mapping[int, bool]]
    ) -> Wait | None:
        certainty = Certainty.BLOCKED
        if (waiting := self.current) and may_be_certain and self._is_certain(waiting.entry):
            certainty = Certainty.CERTAIN
        if not (waiting := waiting or self.blocked() or self._just_failed()):
            certainty, waiting = (
                Certainty.POSSIBLE,
                self.polled() or self.on_gpu or self._launched(),
            )
        if waiting is None or not waiting.entry.number:
            return None
        entry, seconds = waiting.entry, clock.now() - waiting.since
        call = numbering, entry.sequence.name, entry.number
        root = _only_one_needed(entry, self._rank)
        failed = clock.now() - waiting.last if waiting is self._failed else 0.0
        present = [rank for rank, is_there in posted(entry.key).items() if is_there]
        where = title(entry), entry.site.text
        return Wait(*call, _needs(entry), *where, seconds, certainty, root, failed, present)

    def _just_failed(self) -> Waiting | None:
        failed, latest = _if_recent(self._failed), self._journal.latest(1)
        return failed if failed and all(each.started < failed.last for each in latest) else None

    def _launched(self) -> Waiting | None:
        """A call whose end is unseen holds up the device, and so sooner or later the program."""
        unconfirmed = [entry for entry in self.unconfirmed if not is_given_up(entry)]
        unseen = [entry for entry in unconfirmed if entry.state is State.UNSEEN]
        if not unseen and (frame := main_frame()) and _may_wait_indirectly(frame):
            pending = [entry for entry in unconfirmed if entry.state is State.PENDING]
            unseen = [entry for entry in pending if entry.sequence.kind is Kind.COLLECTIVES]
        oldest = min(unseen, key=lambda entry: entry.started, default=None)
        return Waiting(oldest, oldest.started) if oldest else None

    def _is_certain(self, entry: Entry) -> bool:
        # Another backend might let the program go on, if strict mode did not hold the call.
        if entry.timeout == math.inf or (
            entry.held and entry.sequence.collectives.backend != "gloo"
        ):
            return False
        return not (self._expects_callback(entry) or runs_rpc()) and _is_alone()

    def _expects_callback(self, awaited: Entry) -> bool:
        others = [each for each in self._followed.copy().values() if each.entry.key != awaited.key]
        return self.has_callbacks and not all(each.opaque for each in others)


def has_no_handle(followed: Followed) -> bool:
    return sys.getrefcount(followed.work) <= 2  # the guard has it, and so has this expression


def is_in_guard(innermost: FrameType) -> bool:
    """If it stays there, it launches a collective or waits for one."""
    return innermost.f_code.co_filename.startswith(stacks.PACKAGE)


def _may_wait_indirectly(innermost: FrameType) -> bool:
    """For another thread, or for a future. The wait of torch's futures has no frame of its own."""
    code = innermost.f_code
    line = linecache.getline(code.co_filename, innermost.f_lineno or 0)
    return code.co_filename == threading.__file__ or bool(_WAITING_LINE.search(line))


def is_symmetric(entry: Entry) -> bool:
    """Whether no member can finish the call unless all make it."""
    return entry.description.fields.get("root") is None and entry.description.received is None


def _if_recent(waiting: Waiting | None) -> Waiting | None:
    return waiting if waiting and clock.now() < waiting.last + timings.still_waiting else None


def _needs(entry: Entry) -> Sequence[int]:
    """An empty call needs nobody, and an `all_to_all` only those that send it something."""
    description, kind = entry.description, entry.sequence.kind
    shape = description.fields.get("shape", ())
    empty = any(0 in each for each in (shape if isinstance(shape, list) else [shape]))
    if kind is Kind.DIGESTS or (kind is Kind.COLLECTIVES and empty):
        return ()
    if description.fields["call"].startswith("all_to_all") and len(entry.ranks) > 2:
        return list(description.received or ())
    return entry.ranks


def _only_one_needed(entry: Entry, rank: int) -> int | None:
    """The root, if the call may finish on this rank without any other member."""
    fields = entry.description.fields
    root: int | None = fields.get("root")
    needs_all = len(entry.ranks) == 2 or (root == rank and fields["call"] in ("gather", "reduce"))
    return None if needs_all else root


def has_work_elsewhere() -> bool:
    """Whether the process would wait for another thread of the program's before it exits."""
    main = threading.main_thread()
    others = [
        each.ident or 0 for each in threading.enumerate() if not each.daemon and each is not main
    ]
    return any(frame and not _is_bystander(frame) for frame in map(frame_of, others))


def _is_alone() -> bool:
    main = threading.main_thread().ident
    # Not in a variable: they include this frame, and the cycle would keep every thread's locals.
    return all(_is_bystander(f) for ident, f in stacks.all_frames().items() if ident != main)


def _is_bystander(innermost: FrameType) -> bool:
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(innermost)]
    own = [module for module in modules if module != "threading"]
    # An executor's idle worker gets work only from another thread.
    if own == ["concurrent.futures.thread"]:
        return True
    # A callback on the backend's thread may begin in the guard.
    return "threading" in modules and bool(own) and own[-1].startswith(_BYSTANDERS)
