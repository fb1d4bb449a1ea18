"""The thread that follows up on calls that are not agreed soon, and at exit."""

from __future__ import annotations

import collections
import math
import threading
import weakref
from typing import Protocol

from commcheck._base import Deadline, clock, settings, start_thread, timings
from commcheck._comm import usual_timeout, usual_warn_after
from commcheck._guard.compare import tally
from commcheck._guard.compare.exchange import HashExchange
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.diagnose import abandoned
from commcheck._guard.diagnose.absences import Absences
from commcheck._guard.diagnose.call_snapshot import CallSnapshot
from commcheck._guard.diagnose.census import Census
from commcheck._guard.diagnose.coverage import Coverage
from commcheck._guard.diagnose.delivery import FaultDelivery
from commcheck._guard.diagnose.investigator import Investigator
from commcheck._guard.diagnose.unblocking import Unblocker
from commcheck._guard.diagnose.works import Works
from commcheck._guard.model.journal import CallSequence, Journal
from commcheck._native import host
from commcheck._native.guard import Entry, State
from commcheck._status import Certainty

_MOST_CROSSINGS = 100
_SMALL_GROUP = 8  # in which each rank may ask for itself


class Ticking(Protocol):
    """What else needs the monitor's thread. A tick never waits."""

    def tick(self) -> None: ...
    def close(self, healthy: bool) -> None: ...


class _Watch:
    def __init__(self, entry: Entry, first_ask: float) -> None:
        self.entry = entry
        self.since = entry.started  # or the last progress of the slowest rank
        self.next_ask = entry.started + first_ask
        self.slowest: int | None = None
        # Whether it was late, near the backend's time-out, and overdue.
        self.stage = False, False, False
        self.deferred = False


class Suspicions:
    """Calls that need an investigation. Adding one never waits."""

    def __init__(self) -> None:
        self.queue: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
        self.urgent = threading.Event()

    def add(self, key: int, why: str) -> None:
        if why == tally.CROSSED and len(self.queue) > 8:
            return
        if len(self.queue) < 64:
            self.queue.append((key, why))
        if why != tally.CROSSED:
            self.urgent.set()


class Monitor:
    def __init__(
        self,
        shared: SharedState,
        journal: Journal,
        exchange: HashExchange,
        investigator: Investigator,
        coverage: Coverage,
        faults: FaultDelivery,
        works: Works,
        suspicions: Suspicions,
        timing: Ticking,
    ) -> None:
        self.census = Census(shared)
        self._shared = shared
        self._journal = journal
        self._exchange = exchange
        self._investigator = investigator
        self._coverage = coverage
        self._faults = faults
        self._works = works
        self._suspicions = suspicions
        self._timing = timing
        self._absences = Absences(shared)
        self._unblocker = Unblocker(shared.watcher.rank, journal, faults, works)
        self._settings = settings.read()
        self._watches: dict[CallSequence, _Watch] = {}
        self._turns: weakref.WeakKeyDictionary[CallSequence, dict[str, int]]
        self._turns = weakref.WeakKeyDictionary()
        self._crossings: set[tuple[int, ...]] = set()
        self._last_watched = 0.0
        self._stopping = False
        self._thread = start_thread(self._run)

    def close(self) -> None:
        """Checks what is still open, before this rank's records go out of reach."""
        self._stopping = True
        self._suspicions.urgent.set()
        if self._thread is not threading.current_thread():
            self._thread.join(10.0)
        try:
            if not self._coverage.off:
                self._check_open_calls(timings.last_hashes + self._exchange.interval)
                self.census.tick(closing=True)
        finally:
            self._timing.close(healthy=not (self._coverage.off or self._faults.latest))
        self._coverage.log_notices()
        self._works.abandon()
        self._faults.close()

    def before_death(self) -> bool:
        """Returns whether there is a fault, which is then logged."""
        self._works.review()
        for entry in [*(watch.entry for watch in self._watches.copy().values()), *self._latest()]:
            if self._is_open(entry) and not self._faults.lasting:
                self._investigator.examine(entry, patience=timings.answer / 2)
        for each in self._faults.lasting:
            if not each.raised:
                self._faults.log(each.fault)
        return bool(self._faults.lasting)

    def _run(self) -> None:
        while not self._stopping:
            self._suspicions.urgent.wait(timings.monitor_interval)
            self._suspicions.urgent.clear()
            try:
                if not (self._stopping or host.is_terminated()):
                    self._tick()
            except Exception as error:
                self._coverage.contain(error)

    def _tick(self) -> None:
        self._coverage.log_notices()
        self._works.review()
        if self._faults.lasting:
            self._works.abandon()
            self._unblocker.tick()
        abandoned.release()
        if forgotten := self._coverage.retirement.forget_oldest():
            self._faults.forget(set(forgotten))
        if self._coverage.off:
            return
        self.census.tick()
        if not self._shared.run and any(map(_has_passed, self._journal.latest(2))):
            self._coverage.ran_ahead = True
        self._follow_suspicions()
        self._update_watches()
        for watch in list(self._watches.values()):
            self._follow_up(watch)
        self._follow_up_stall()
        self._timing.tick()

    def _latest(self) -> list[Entry]:
        """The last call of each sequence that was used of late."""
        recent = [*self._journal.latest(8), *self._journal.fresh()]
        return list({entry.sequence: entry for entry in recent}.values())

    def _check_open_calls(self, linger: float) -> None:
        exchange = self._exchange
        exchange.flush()
        deadline = Deadline(linger if exchange.spans_hosts() else 0.0)
        for _ in deadline.attempts():
            self._follow_suspicions()
            self._works.review()
            self._update_watches()
            done = not self._watches and exchange.tally.is_idle()
            if done or self._faults.undelivered:
                break
        latest = [e for e in self._journal.fresh() if self._is_open(e)]
        for entry in [*(watch.entry for watch in self._watches.values()), *latest]:
            if self._is_open(entry) and not deadline.extended(2 * timings.answer).expired:
                self._investigator.examine(entry)

    def _follow_suspicions(self) -> None:
        while self._suspicions.queue:
            key, why = self._suspicions.queue.popleft()
            if (entry := self._journal.find(key)) is None:
                continue
            if why != tally.CROSSED:
                self._investigator.suspect(entry)
            elif entry.hashes[4:] not in self._crossings and len(self._crossings) < _MOST_CROSSINGS:
                self._crossings.add(entry.hashes[4:])
                self._investigator.warn_of_crossing(entry)

    def _is_open(self, entry: Entry) -> bool:
        if entry.settled or entry.state is State.IDLE or entry.sequence.calls.fault:
            return False
        if entry.sequence.collectives.unchecked:
            return False
        return bool(entry.error) or not self._exchange.agreed(entry)

    def _update_watches(self) -> None:
        """One call of each sequence is watched at a time: later ones cannot finish before it."""
        watches = self._watches = {s: w for s, w in self._watches.items() if self._is_open(w.entry)}
        first_ask = timings.first_question + (
            self._exchange.interval if self._exchange.spans_hosts() else 0
        )
        for entry in self._journal.take_fresh(list(watches)):
            if self._is_open(entry):
                watches[entry.sequence] = _Watch(entry, first_ask)
        self._works.waits.unconfirmed = [watch.entry for watch in watches.values()]

    def _follow_up(self, watch: _Watch) -> None:
        entry, now = watch.entry, clock.now()
        waited, failed = now - watch.since, entry.state is State.CUT_OFF
        if now < watch.next_ask and waited < timings.first_question and not failed:
            return
        limit = entry.timeout or entry.sequence.timeout() or math.inf
        # The guard raises on its own clock only if asked to, or where it keeps the backend waiting.
        deadline = limit if entry.held else math.inf
        if self._settings.timeout and not math.isinf(entry.timeout or 0):
            deadline = min(deadline, self._settings.timeout)
        late = waited >= self._warn_after(min(usual_timeout(limit), deadline))
        final = now - entry.started >= usual_timeout(limit) and deadline > limit
        overdue = waited >= deadline or failed
        stage = late, final, overdue
        if stage == watch.stage and now < watch.next_ask:
            return
        watch.stage = stage
        watch.next_ask = now + min(max(waited / 2, timings.first_question), timings.longest_pause)
        # One rank asks for all. If that brings no verdict by the deadline, each asks for itself.
        if not (overdue and watch.deferred) and not self._takes_turn(entry, late or final):
            if overdue:
                watch.deferred, watch.next_ask = True, now + timings.report
            return
        patience = min(timings.answer, max(limit - waited, 0.3)) if final else timings.answer
        snapshot = self._investigator.examine(entry, overdue, patience)
        if self._is_open(entry) and waited >= timings.deadlock_after and snapshot.are_waiting():
            self._search_for_deadlock(snapshot)
        if len(entry.ranks) == len(snapshot.counts):
            slowest = min(snapshot.counts.get(rank, 0) for rank in entry.ranks)
            if watch.slowest is not None and slowest > watch.slowest:
                watch.since, late = now, False
            watch.slowest = slowest
        if self._is_open(entry):
            self._absences.warn_of_lost_store()
            if (late or final) and not failed:
                self._absences.warn_of_lateness(snapshot, final)
            self._absences.warn_of_silence(snapshot, late or final)
        # Where the end of a call is unseen and nobody is known to be absent, none will ever be.
        unknowable = (
            (final or overdue) and entry.state is State.UNSEEN and not snapshot.holding_up()
        )
        done = entry.state is State.DONE and not (entry.held and waited < timings.digests)
        if failed or unknowable or done or (overdue and entry.held):
            entry.settled = True

    def _search_for_deadlock(self, snapshot: CallSnapshot) -> None:
        diagnosis = snapshot.diagnose()
        if self._shared.watcher.rank not in diagnosis.deadlock:
            return
        shortest = min(wait.seconds for wait in diagnosis.deadlock.values())
        if diagnosis.certainty is Certainty.CERTAIN:
            self._investigator.announce_deadlock(snapshot, diagnosis)
        elif diagnosis.certainty is Certainty.BLOCKED and shortest >= timings.likely_deadlock_after:
            self._absences.warn_of_deadlock(snapshot, diagnosis)

    def _follow_up_stall(self) -> None:
        """No watch covers a call that all ranks have made, or a message that nobody waits for."""
        waits = self._works.waits
        polled = None if waits.current else waits.polled()
        if (waiting := polled or waits.on_gpu or waits.blocked()) is None:
            return
        entry = waiting.entry
        if entry.sequence in self._watches:
            self._last_watched = clock.now()  # until then it waited for a rank
        seconds = clock.now() - max(waiting.since, self._last_watched)
        if seconds < timings.first_question or not entry.number or entry.sequence.calls.fault:
            return
        if (
            entry.sequence in self._watches
            or entry.sequence.collectives.unchecked
            or self._shared.trouble
        ):
            return
        late = seconds >= self._warn_after(usual_timeout(entry.sequence.timeout() or math.inf))
        if late and self._absences.is_to_report_stall(entry):
            self._absences.warn_of_stall(
                self._investigator.take_snapshot(entry), seconds, bool(polled)
            )

    def _warn_after(self, deadline: float) -> float:
        return self._settings.warn_after or usual_warn_after(deadline)

    def _takes_turn(self, entry: Entry, late: bool) -> bool:
        if not self._shared.run or len(entry.ranks) <= _SMALL_GROUP:
            return True
        # A rank that is done with the call, or has only just come, would not warn for the others.
        may_warn = late and entry.state is not State.DONE
        duty = f"{entry.sequence.base}/{'late-turn' if may_warn else 'turn'}"
        turns = self._turns.setdefault(entry.sequence, {})
        won, turns[duty] = self._shared.take_turn(duty, turns.get(duty, 0))
        return won


def _has_passed(entry: Entry) -> bool:
    return entry.launched and entry.state in (State.DONE, State.UNSEEN)
