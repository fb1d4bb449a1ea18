"""Finds ranks that wait for each other in different calls, long before any time-out.

Only certain deadlocks count: each rank needs the next, and has no thread that could help it.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from commcheck import _clock
from commcheck._agreement.verdict import MISSING, Verdict
from commcheck._guard.hearing import with_history
from commcheck._guard.journal import Kind, title
from commcheck._native.guard import Entry, Followed
from commcheck._torch_dispatch import runs_rpc
from commcheck._wording import group_ranks, message, name_ranks, table_of

# A call that has been waited for so long is not merely slow to return.
_LEAST_WAIT = 1.0
_MOST_ASKED = 64  # beyond the members of two calls

# The threads that these modules start never make a collective call.
_BYSTANDERS = {
    "commcheck._agreement.watching",
    "commcheck._agreement.workers",
    "commcheck._guard.monitor",
    "multiprocessing.queues",
    "torch.utils.data._utils.pin_memory",
    "tqdm._monitor",
}


class Block(NamedTuple):
    """The call that a rank is stuck in, for as long as any of `needs` has not made it."""

    stream: str
    number: int
    needs: Sequence[int]
    title: str
    site: str

    @property
    def call(self) -> tuple[str, int]:
        return self.stream, self.number


class Witness(NamedTuple):
    block: Block
    is_absent: bool  # from the call that it was asked about
    recent: Sequence[str] = ()  # its last calls


class Deadlock(NamedTuple):
    verdict: Verdict
    blocks: dict[int, Block]  # by rank


class Waits:
    """What the main thread is waiting for, with no time limit of the program's."""

    def __init__(self, rank: int, followed: dict[int, Followed]) -> None:
        self.current: tuple[Entry, float] | None = None
        self.has_callbacks = False  # they run on the backend's threads, and may make calls
        self._rank = rank
        self._followed = followed

    @contextlib.contextmanager
    def awaiting(self, entry: Entry) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self.current = entry, _clock.now()
        try:
            yield
        finally:
            self.current = None

    def block(self) -> Block | None:
        if (current := self.current) is None:
            return None
        entry, since = current
        if _clock.now() < since + _LEAST_WAIT or entry.timeout == math.inf:
            return None
        if self._expects_callback(entry) or runs_rpc() or not _is_alone():
            return None
        needs = [each for each in _needs(entry, self._rank) if each != self._rank]
        return Block(entry.stream.name, entry.number, needs, title(entry), entry.site.text)

    def _expects_callback(self, awaited: Entry) -> bool:
        others = [each for each in self._followed.copy().values() if each.entry.key != awaited.key]
        return self.has_callbacks and not all(each.opaque for each in others)


def find(rank: int, block: Block, ask: Callable[[Block], Mapping[int, Witness]]) -> Deadlock | None:
    """One that `rank` is part of. `ask` returns the blocked ranks among those that a call needs."""
    paths, queue, asked = {block.call: [block]}, [block], 0
    known: dict[int, Witness] = {}
    for step in queue:  # it grows
        path = paths[step.call]
        asked += len(step.needs) * (len(path) > 2)
        if asked > _MOST_ASKED:
            break
        witnesses = ask(step)
        known |= witnesses
        if rank in witnesses and witnesses[rank][:2] == (block, True):
            calls = {each.call for each in path}
            involved = {r: known[r] for r in sorted(known) if known[r].block.call in calls}
            # If a rank has moved on since it was asked, its wait had another end.
            return _report(involved) if {w.block.call for w in involved.values()} == calls else None
        for further, is_absent, _ in witnesses.values():
            if is_absent and further.call not in paths:
                paths[further.call] = [*path, further]
                queue.append(further)
    return None


def _report(witnesses: dict[int, Witness]) -> Deadlock:
    blocks = {rank: each.block for rank, each in witnesses.items()}
    camps = group_ranks({rank: block.call for rank, block in blocks.items()}).values()
    largest, second = sorted(camps, key=len, reverse=True)[:2]
    culprits = sorted(blocks.keys() - (largest if len(largest) > len(second) else ()))
    sides = name_ranks(culprits) + f" and {name_ranks(largest)}" * (len(culprits) < len(blocks))
    headline = f"deadlock: {sides} wait for each other in calls that do not match"
    lines = table_of({r: f"waiting in {b.title} at {b.site}" for r, b in blocks.items()})
    verdict = Verdict(MISSING, (), culprits, message(headline, lines))
    return Deadlock(with_history(verdict, {r: w.recent for r, w in witnesses.items()}), blocks)


def is_symmetric(entry: Entry) -> bool:
    """Whether no member can finish the call unless all make it."""
    return entry.description.fields.get("root") is None and entry.description.received is None


def _needs(entry: Entry, rank: int) -> Sequence[int]:
    """A rooted call may finish without some members, and an empty one without any."""
    fields, kind = entry.description.fields, entry.stream.kind
    shapes = fields["shape"] if isinstance(fields.get("shape"), list) else [fields.get("shape", ())]
    if kind is Kind.DIGESTS or (kind is Kind.COLLECTIVES and any(0 in each for each in shapes)):
        return ()
    if kind is not Kind.COLLECTIVES or len(entry.ranks) == 2:
        return entry.ranks
    if entry.description.received is not None:
        return list(entry.description.received)
    root = fields.get("root")
    if root is None or (root == rank and fields["call"] in ("gather", "reduce")):
        return entry.ranks
    return [root]


def _is_alone() -> bool:
    main = threading.main_thread().ident
    frames = sys._current_frames()
    return all(_is_bystander(frame) for ident, frame in frames.items() if ident != main)


def _is_bystander(innermost: FrameType) -> bool:
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(innermost)]
    own = [module for module in modules if module != "threading"]
    # An executor's idle worker gets work only from another thread.
    return own == ["concurrent.futures.thread"] or (bool(own) and own[-1] in _BYSTANDERS)
