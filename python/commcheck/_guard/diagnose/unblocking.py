"""Frees a rank that is blocked for good in a faulty call. One that runs its own code is left be."""

from __future__ import annotations

from commcheck._base import clock, log
from commcheck._base.exit import exit_with_failure
from commcheck._base.timings import timings
from commcheck._guard.diagnose.delivery import Faults, Lasting
from commcheck._guard.diagnose.waits import is_in_guard, main_frame
from commcheck._guard.diagnose.works import Works
from commcheck._guard.model.journal import Journal, Kind
from commcheck._native.guard import State
from commcheck._torch.dispatch import break_connections, plain_is_completed, waits_for_gpu


class Unblocker:
    def __init__(self, rank: int, journal: Journal, faults: Faults, works: Works) -> None:
        self._rank = rank
        self._journal = journal
        self._faults = faults
        self._works = works
        self._woken: set[str] = set()  # lanes
        self._stuck: tuple[object, float] = None, 0.0  # the main thread's place, and since when

    def tick(self) -> None:
        now, stuck = clock.now(), None
        for each in self._faults.lasting:
            lane = each.stream.lane
            if lane.backend != "gloo":
                stuck = stuck or (each if self._holds_main_thread(each) else None)
            elif lane.name not in self._woken and now > each.since + timings.wake_gloo_after:
                blocked = self._is_awaited(each) or self._holds_main_thread(each)
                if blocked and (group := lane.group()) is not None:
                    self._woken.add(lane.name)
                    break_connections(group)

        frame = main_frame() if stuck else None
        place = frame and (id(frame), frame.f_lasti)
        if place != self._stuck[0]:
            self._stuck = place, now
        elif stuck and now > self._stuck[1] + timings.end_blocked_rank_after:
            self._faults.log(stuck.fault)
            log.write(
                f"commcheck guard: ends rank {self._rank} with status 1: it is blocked for good "
                "in that call, and its backend cannot be woken"
            )
            exit_with_failure()

    def _is_awaited(self, lasting: Lasting) -> bool:
        """Whether some thread may wait for a work of the sequence where no error can reach it."""
        return any(
            each.entry.stream is lasting.stream
            and each.entry.state is State.PENDING
            and (each.opaque or not (lasting.raised or plain_is_completed(each.work)))
            for each in self._works.followed.copy().values()
        )

    def _holds_main_thread(self, lasting: Lasting) -> bool:
        entry, current = lasting.entry, self._works.waits.current
        if lasting.stream.kind is Kind.NEW_GROUPS:
            return current is not None and current.entry.stream is lasting.stream
        if current or entry is None or (frame := main_frame()) is None:
            return False
        if entry.state not in (State.PENDING, State.UNSEEN):
            return False
        if waits_for_gpu(frame):
            return entry.launched and lasting.stream.lane.backend != "gloo"
        calls = [each for each in self._journal.latest(8) if each.stream.calls is each.stream]
        is_last = bool(calls) and calls[-1].stream is lasting.stream
        return is_last and not lasting.raised and is_in_guard(frame)
