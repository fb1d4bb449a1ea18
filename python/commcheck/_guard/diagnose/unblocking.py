"""Frees a rank that is blocked for good in a faulty call. One that runs its own code is left be."""

from __future__ import annotations

import weakref

from commcheck._base import clock, exit_with_failure, log, main_frame, timings
from commcheck._guard.diagnose.delivery import FaultDelivery, LastingFault
from commcheck._guard.diagnose.waits import has_work_elsewhere, is_in_guard
from commcheck._guard.diagnose.works import Works
from commcheck._guard.model.journal import CallSequence, Journal, Kind
from commcheck._native.guard import State
from commcheck._status import recorder
from commcheck._torch.interception import break_connections, plain_is_completed, waits_for_gpu


class Unblocker:
    def __init__(self, rank: int, journal: Journal, faults: FaultDelivery, works: Works) -> None:
        self._rank = rank
        self._journal = journal
        self._faults = faults
        self._works = works
        self._woken: weakref.WeakSet[CallSequence] = weakref.WeakSet()
        self._stuck: tuple[object, float] = None, 0.0  # the main thread's place, and since when

    def tick(self) -> None:
        now, stuck, awaited = clock.now(), None, self._awaited()
        for each in self._faults.lasting:
            collectives = each.sequence.collectives
            if collectives.backend != "gloo":
                stuck = stuck or (each if self._holds_main_thread(each) else None)
            elif collectives not in self._woken and now > each.since + timings.wake_gloo_after:
                blocked = each.sequence in awaited or self._holds_main_thread(each)
                if blocked and (group := collectives.group()) is not None:
                    self._woken.add(collectives)
                    break_connections(group)

        frame = main_frame() if stuck else None
        place = frame and (id(frame), frame.f_lasti)
        if place != self._stuck[0] or (stuck and has_work_elsewhere()):  # such as a checkpoint
            self._stuck = place, now
        elif stuck and now > self._stuck[1] + timings.end_blocked_rank_after:
            self._faults.log(stuck.fault)
            log.write(
                f"commcheck guard: ends rank {self._rank} with status 1: it is blocked for good "
                "in that call, and its backend cannot be woken"
            )
            if recorder.current:
                recorder.current.end("was ended by its guard", timings.save_at_exit)
            exit_with_failure()

    def _awaited(self) -> set[CallSequence]:
        """Those for whose works some thread may wait where no error can reach it."""
        return {
            each.entry.sequence
            for each in self._works.followed.copy().values()
            if each.entry.state is State.PENDING
            and (
                each.opaque or not (each.entry.sequence.has_raised or plain_is_completed(each.work))
            )
        }

    def _holds_main_thread(self, lasting: LastingFault) -> bool:
        entry, current = lasting.entry, self._works.waits.current
        if lasting.sequence.kind is Kind.NEW_GROUPS:
            return current is not None and current.entry.sequence is lasting.sequence
        if current or entry is None or entry.state not in (State.PENDING, State.UNSEEN):
            return False
        if (frame := main_frame()) is None:
            return False
        if waits_for_gpu(frame):
            return entry.launched and lasting.sequence.collectives.backend != "gloo"
        if lasting.raised or not is_in_guard(frame):
            return False
        calls = [each for each in self._journal.latest(8) if each.sequence.calls is each.sequence]
        return bool(calls) and calls[-1].sequence is lasting.sequence
