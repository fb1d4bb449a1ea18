"""What meetings in the store have in common: waiting, giving up, and agreeing on one report."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from commcheck import _clock
from commcheck._agreement import inquiry, process
from commcheck._agreement.failover import OWN_PREFIX, LeaderAbsent
from commcheck._agreement.meeting import WARNING, Meeting
from commcheck._agreement.record import seal, unseal
from commcheck._agreement.store import Connection, Link, StoreLost
from commcheck._agreement.store_loss import host_left, store_lost
from commcheck._agreement.store_rounds import Decide, StoreRounds, await_verdict, propose_verdict
from commcheck._agreement.verdict import CLOSED, DAMAGE, MISSING, STALE, Verdict
from commcheck._agreement.workers import NoThread
from commcheck._wording import message

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.session import Session
    from commcheck._agreement.watcher import Watcher

_NEIGHBOUR_INTERVAL = 0.5
_POST_TIME = 0.5  # for this rank's own entry to reach the store before it gives up


class StoreMeeting(Meeting):
    uses_store = True
    suffix = ""  # of the prefix of its rounds

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.parties = session.size
        self._interrupted = False
        self._next_look = 0.0
        self._kept_report: Verdict | None = None

    @property
    def watcher(self) -> Watcher:
        return self.session.watcher

    @property
    def link(self) -> Link:
        return self.session.watcher.link

    @property
    def rounds(self) -> StoreRounds:
        prefix = OWN_PREFIX if self.session.has_own_store() else self.session.attempt
        return StoreRounds(prefix + self.suffix, self.parties)

    def roll(self, store: Connection, number: int) -> dict[int, str]:
        """Where the ranks wait that have posted in a round."""
        raise NotImplementedError

    def take_part(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        raise NotImplementedError

    def meet(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        try:
            self.reach_store(call)
            return self.take_part(call, signature, payload, source)
        except StoreLost as lost:
            return self._without_store(call, lost)
        except NoThread as error:
            return self._without_threads(call, error)

    def reach_store(self, call: Call) -> None:
        """Raises StoreLost, unless the job's store is still there or the group has its own."""
        try:
            self.watcher.resume()
        except StoreLost:
            if not self._may_fail_over():
                raise
        if self._may_fail_over() and (failover := self.session.failover):
            failover.complete(call)

    def may_retry(self, link: Link, posted: bool) -> bool:
        """After StoreLost on `link`. Its host's notice alone does not mean that it has ended."""
        noticed = self.watcher.store_host is not None and self.session.store_host is None
        return link is not self.link or self._may_fail_over() or (noticed and not posted)

    def post(self, call: Call, party: int, entry: object, decide: Decide) -> Verdict | None:
        while True:
            link, posted = self.link, threading.Event()
            try:
                return self._post(call, link, party, entry, decide, posted)
            except StoreLost:
                if not self.may_retry(link, posted.is_set()):
                    raise
            self.reach_store(call)

    def give_up(self, decide: Decide) -> Verdict | None:
        number, closure = self.number, self._closure(self.gone())
        return self.link.run(lambda store: self.rounds.give_up(store, number, decide, closure))

    def settle(self, call: Call, verdict: Verdict | None) -> Verdict:
        """Turns a closed round into the report that all ranks raise."""
        if verdict is None:
            text = (
                f"{call.title}: the verdict changed on its way to rank {self.session.rank}, twice"
            )
            return Verdict(DAMAGE, (), [self.session.rank], message(text, []))
        if verdict.kind != CLOSED:
            return verdict
        self._wake_host()
        gone = {r: why.decode() for r, why in zip(verdict.ranks, verdict.payloads, strict=True)}
        key, number = f"{self.rounds.prefix}/report", self.number
        patience = inquiry.PATIENCE
        if not self.link.run(lambda store: self._elect(store, f"{key}er")):
            job = self.link.start(lambda store: await_verdict(store, key))
            if job.wait(inquiry.REPORT_WAIT) and (report := job.result()):
                return report
            patience = 0.0  # the reporter has failed too
        roll = self.link.run(lambda store: self.roll(store, number), inquiry.PATIENCE)
        own = inquiry.investigate(call, roll, gone, patience, closed=self.rounds.prefix)
        if (host := self.session.store_host) is not None and gone.get(host):
            own = host_left(call, host, gone[host])  # as on ranks that come after the store's end
        return (
            self.link.run(lambda store: propose_verdict(store, key, own), inquiry.PATIENCE) or own
        )

    def abandon(self, call: Call) -> Verdict:
        self.number += 1
        rounds, number, closure = self.rounds, self.number, self._closure(self.gone())
        try:
            verdict = self.link.run(lambda store: rounds.propose(store, number, closure))
            return self.settle(call, verdict or closure)
        except StoreLost as lost:
            return self._without_store(call, lost)

    def closed(self) -> bool:
        return self._interrupted or super().closed()

    def gone(self) -> dict[int, str]:
        gone = super().gone()
        if _clock.now() >= self._next_look:
            self.look_around()
            states = self.watcher.neighbours(self.session.places)
            gone = {rank: "" for rank, state in states.items() if state == process.DEAD} | gone
            if not gone:
                self._next_look = _clock.now() + _NEIGHBOUR_INTERVAL
        return gone

    def has_met(self) -> bool:
        """Whether this rank knows in which rounds the group meets."""
        return bool(self.session.attempt) or self.session.has_own_store()

    def find_rounds(self) -> None:
        """Makes `has_met` true without taking part, for a rank that is about to leave."""

    def look_around(self) -> None:
        """A chance to learn of more ranks on this machine."""

    def interrupt(self, closed: str) -> None:
        if self.has_met() and closed == self.rounds.prefix:
            self._wake_host()

    def keep_report(self, store: Connection) -> None:
        if self.has_met() and store.has(key := f"{self.rounds.prefix}/report"):
            self._kept_report = await_verdict(store, key)

    def warn(self, call: Call) -> None:
        if self.number and (self.host is None or self.host.claim(WARNING, call.warning_number)):
            number = self.number + bool(call.moving)
            self.link.start(lambda store: self._warn(store, call, number))

    def leave(self, farewell: str) -> None:
        super().leave(farewell)
        self.close_rounds(farewell)

    def close_rounds(self, farewell: str) -> None:
        closure = self._closure({self.session.rank: farewell})

        def close_first_open_round(store: Connection) -> None:
            for number in range(max(self.number, 1), self.number + 2):
                verdict = self.rounds.propose(store, number, closure)
                if verdict and verdict.kind == CLOSED:
                    return

        with contextlib.suppress(StoreLost):
            self.link.run(close_first_open_round)

    def _may_fail_over(self) -> bool:
        return self.session.failover is not None and self.session.failover.is_due()

    def _post(
        self,
        call: Call,
        link: Link,
        party: int,
        entry: object,
        decide: Decide,
        posted: threading.Event,
    ) -> Verdict | None:
        rounds, number, failover = self.rounds, self.number, self.session.failover
        job = link.start(
            lambda store: rounds.take_part(store, number, party, entry, decide, posted),
            dedicated=True,
        )
        if not call.wait(job.wait):
            posted.wait(_POST_TIME)  # or the report would count this rank among the absent
            return self.give_up(decide)
        verdict = job.result()
        if failover is not None and verdict is not None and verdict.kind != STALE:
            failover.remember(self.suffix, number, verdict)
        return verdict

    def _warn(self, store: Connection, call: Call, number: int) -> None:
        """One rank a host logs, and one of those does the asking for all."""
        key = f"{self.rounds.prefix}/warning/{call.warning_number}"
        host_key = f"{key}/{process.memory_domain()}"
        if not self._elect(store, host_key):
            return
        asks = self._elect(store, f"{key}/asker")
        if asks:
            propose_verdict(store, key, inquiry.investigate(call, self.roll(store, number), {}))
        if self._soon(lambda: store.has(key)) and (report := await_verdict(store, key)):
            call.log_delay(report)
        while call.session.active is call and not self.link.closed.wait(1.0):
            pass
        for used in [host_key, key, f"{key}/asker"] if asks else [host_key]:
            if not self.link.lost:
                store.delete(used)

    def _soon(self, condition: Callable[[], object]) -> bool:
        give_up = _clock.now() + inquiry.REPORT_WAIT
        while not condition():
            if _clock.now() > give_up or self.link.closed.wait(0.1):
                return False
        return True

    def _elect(self, store: Connection, key: str) -> bool:
        return bool(
            unseal(store.propose(key, seal(self.session.rank, key)), key) == self.session.rank
        )

    def _closure(self, gone: dict[int, str]) -> Verdict:
        """Signed, so that a rank that finds it later can ask whether it is from this run."""
        farewells = [farewell.encode() for farewell in gone.values()]
        return Verdict(CLOSED, farewells, list(gone), f"{self.session.rank} {self.watcher.mailbox}")

    def _wake_host(self) -> None:
        self._interrupted = True
        if self.host is not None:
            self.host.close()

    def _without_store(self, call: Call, lost: StoreLost) -> Verdict:
        self._wake_host()
        if isinstance(lost, LeaderAbsent):
            return Verdict(MISSING, (), self.session.ranks[:1], f"{call.title} {lost}")
        return self._kept_report or store_lost(call, str(lost))

    def _without_threads(self, call: Call, error: NoThread) -> Verdict:
        """This rank can neither wait nor ask, so it writes the report and leaves."""
        rank, farewell = self.session.rank, f"cannot start a thread ({error})"
        hint = "  Look at its limits on memory and on processes: ulimit -v, ulimit -u, pids.max."
        own = Verdict(MISSING, (), [rank], message(f"{call.title}: rank {rank} {farewell}", [hint]))
        report = None
        with contextlib.suppress(StoreLost):
            self.find_rounds()
            key = f"{self.rounds.prefix}/report"
            report = self.link.run(lambda store: propose_verdict(store, key, own))
            self.close_rounds(farewell)
        self._wake_host()
        return report or own
