"""The thread that follows up on calls that are not agreed soon, and has the last word."""

from __future__ import annotations

import collections
import contextlib
import logging
import math
import os
import select
import threading
import time

from commcheck import _clock, _settings
from commcheck._agreement import inquiry
from commcheck._agreement.call import usual_timeout, usual_warn_after
from commcheck._guard import tally
from commcheck._guard.absences import Absences
from commcheck._guard.exchange import Exchange
from commcheck._guard.faults import Faults
from commcheck._guard.inquest import Inquest
from commcheck._guard.journal import Journal, Stream
from commcheck._guard.works import Works
from commcheck._native import guard as native
from commcheck._native.guard import Entry, State

_TICK = 0.1
_FIRST_ASK = 0.4
_LONGEST_PAUSE = 5.0
_DIGEST_WAIT = 5.0
_LINGER = 0.5
_MOST_CROSSINGS = 100
_SMALL_GROUP = 8  # in which each rank may ask for itself

_log = logging.getLogger("commcheck")


class _Watch:
    def __init__(self, entry: Entry, first_ask: float) -> None:
        self.entry = entry
        self.since = entry.started  # or the last progress of the slowest rank
        self.next_ask = entry.started + first_ask
        self.slowest: int | None = None
        self.was_late = False
        self.deferred = False
        self.searched: list[object] = []  # the blocks in which no deadlock was found


class Suspicions:
    """Calls that need an inquest. Adding one never waits."""

    def __init__(self) -> None:
        self.queue: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
        self.reader, self.writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

    def add(self, key: int, why: str) -> None:
        if why == tally.CROSSED and len(self.queue) > 8:
            return
        if len(self.queue) < 64:
            self.queue.append((key, why))
        if why != tally.CROSSED:
            self.wake()

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self.writer, b".")

    def __del__(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


class Monitor:
    def __init__(
        self,
        journal: Journal,
        exchange: Exchange,
        inquest: Inquest,
        absences: Absences,
        faults: Faults,
        works: Works,
        suspicions: Suspicions,
    ) -> None:
        self._journal = journal
        self._exchange = exchange
        self._inquest = inquest
        self._absences = absences
        self._faults = faults
        self._works = works
        self._suspicions = suspicions
        self._settings = _settings.read()
        self._watches: dict[Stream, _Watch] = {}
        self._turns: dict[str, int] = {}
        self._crossings: set[tuple[int, ...]] = set()
        self._stopping = False
        native.delay_death(suspicions.writer)
        self._thread = threading.Thread(target=self._run, name="commcheck", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Checks what is still open, before this rank's records go out of reach."""
        self._stopping = True
        self._suspicions.wake()
        if self._thread is not threading.current_thread():
            self._thread.join(10.0)
        try:
            if self._journal.latest(1) and not self._faults.latest:
                self._exchange.met.wait(_LINGER)
            self._check_open_calls(_LINGER + self._exchange.interval)
            self._works.abandon()
            self._faults.close()
        finally:
            native.delay_death(-1)

    def _run(self) -> None:
        reader = self._suspicions.reader
        poller = select.poll()
        poller.register(reader, select.POLLIN)
        while not self._stopping:
            dying = bool(poller.poll(_TICK * 1000)) and b"!" in os.read(reader, 4096)
            try:
                if dying:
                    self._check_open_calls(0.0)
                    self._faults.close()
                elif not self._stopping:
                    self._tick()
            except Exception:
                _log.exception("commcheck guard: a check has failed, and is skipped")
                for watch in self._watches.values():
                    watch.entry.settled = True
            if dying:
                native.let_die()

    def _tick(self) -> None:
        self._follow_suspicions()
        self._update_watches()
        for watch in list(self._watches.values()):
            self._follow_up(watch)
        if self._faults.latest:
            self._works.abandon()
            self._faults.enforce(self._works.interrupt)

    def _check_open_calls(self, linger: float) -> None:
        exchange = self._exchange
        exchange.flush()
        give_up = _clock.now() + (linger if exchange.spans_hosts() else 0.0)
        while True:
            self._follow_suspicions()
            self._update_watches()
            done = not self._watches and exchange.tally.is_idle()
            if done or self._faults.undelivered or _clock.now() >= give_up:
                break
            time.sleep(0.005)
        latest = [e for e in self._journal.fresh() if self._is_open(e)]
        for entry in [*(watch.entry for watch in self._watches.values()), *latest]:
            if self._is_open(entry) and _clock.now() < give_up + 2 * inquiry.PATIENCE:
                self._inquest.examine(entry)

    def _follow_suspicions(self) -> None:
        while self._suspicions.queue:
            key, why = self._suspicions.queue.popleft()
            if (entry := self._journal.find(key)) is None:
                continue
            if why != tally.CROSSED:
                self._inquest.suspect(entry)
            elif entry.mark[4:] not in self._crossings and len(self._crossings) < _MOST_CROSSINGS:
                self._crossings.add(entry.mark[4:])
                self._inquest.warn_of_crossing(entry)

    def _is_open(self, entry: Entry) -> bool:
        if entry.settled or entry.state is State.IDLE or entry.stream.calls.fault:
            return False
        return bool(entry.error) or not self._exchange.agreed(entry)

    def _update_watches(self) -> None:
        """One call of each sequence is watched at a time: later ones cannot finish before it."""
        self._works.review()
        watches = self._watches = {s: w for s, w in self._watches.items() if self._is_open(w.entry)}
        first_ask = _FIRST_ASK + (self._exchange.interval if self._exchange.spans_hosts() else 0)
        for entry in self._journal.take_fresh(list(watches)):
            if self._is_open(entry):
                watches[entry.stream] = _Watch(entry, first_ask)

    def _follow_up(self, watch: _Watch) -> None:
        entry, now = watch.entry, _clock.now()
        waited = now - watch.since
        if now < watch.next_ask and waited < _FIRST_ASK and entry.state is not State.CUT_OFF:
            return
        limit = entry.timeout or entry.stream.timeout() or math.inf
        deadline = usual_timeout(limit)
        if self._settings.timeout and not math.isinf(entry.timeout or 0):
            deadline = min(deadline, self._settings.timeout)
        overdue = waited >= deadline or entry.state is State.CUT_OFF
        late = waited >= (self._settings.warn_after or usual_warn_after(deadline))
        newly_late = late and not watch.was_late
        if not (newly_late or now >= watch.next_ask or (overdue and not watch.deferred)):
            return
        watch.was_late |= late
        watch.next_ask = now + min(max(waited / 2, _FIRST_ASK), _LONGEST_PAUSE)
        # One rank asks for all. If that brings no verdict by the deadline, each asks for itself.
        if not (overdue and watch.deferred) and not self._takes_turn(entry, late):
            if overdue:
                watch.deferred, watch.next_ask = True, now + inquiry.REPORT_WAIT
            return
        watch.deferred = overdue
        patience = min(inquiry.PATIENCE, max(limit - waited, 0.3)) if overdue else inquiry.PATIENCE
        hearing = self._inquest.examine(entry, overdue, patience)
        blocked = hearing.blocked()
        if blocked and blocked != watch.searched and self._inquest.search_for_deadlock():
            watch.searched = blocked
        slowest = min(hearing.counts.get(rank, 0) for rank in entry.ranks)
        if (
            watch.slowest is not None
            and slowest > watch.slowest
            and len(entry.ranks) == len(hearing.counts)
        ):
            watch.since, late = now, False
        if len(entry.ranks) == len(hearing.counts):
            watch.slowest = slowest
        if self._is_open(entry):
            if late and not overdue:
                self._absences.warn_of_lateness(hearing)
            self._absences.warn_of_silence(hearing, late or overdue)
        if overdue or (entry.state is State.DONE and not (entry.held and waited < _DIGEST_WAIT)):
            entry.settled = True

    def _takes_turn(self, entry: Entry, late: bool) -> bool:
        if not self._exchange.run or len(entry.ranks) <= _SMALL_GROUP:
            return True
        # A rank that is done with the call, or has only just come, would not warn for the others.
        may_warn = late and entry.state is not State.DONE
        duty = f"{entry.stream.base}/{'late-turn' if may_warn else 'turn'}"
        won, self._turns[duty] = self._inquest.claim(duty, self._turns.get(duty, 0))
        return won
