"""What meetings in the store have in common: waiting, giving up, and agreeing on one report."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from commcheck._base import clock, process
from commcheck._base.text import message
from commcheck._base.threads import NoThread
from commcheck._base.timings import timings
from commcheck._protocol.codec import seal, unseal
from commcheck._protocol.verdict import CLOSED, DAMAGE, MISSING, STALE, Verdict
from commcheck._rounds.failover import OWN_PREFIX, LeaderAbsent
from commcheck._rounds.interface import WARNING, Rounds
from commcheck._rounds.store import Decide, StoreRounds, await_verdict, propose_verdict
from commcheck._status import polling
from commcheck._status.store_loss import host_left, store_lost
from commcheck._store.client import Connection, StoreClient, StoreLost

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator
    from commcheck._status.watcher import Watcher


class StoreBackedRounds(Rounds):
    uses_store = True
    suffix = ""  # of the prefix of its rounds

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self.parties = comm.size
        self._interrupted = False
        self._next_look = 0.0
        self._kept_report: Verdict | None = None

    @property
    def watcher(self) -> Watcher:
        return self.comm.watcher

    @property
    def link(self) -> StoreClient:
        return self.comm.watcher.client

    @property
    def rounds(self) -> StoreRounds:
        prefix = OWN_PREFIX if self.comm.has_own_store() else self.comm.attempt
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
        if self._may_fail_over() and (failover := self.comm.failover):
            failover.complete(call)

    def may_retry(self, link: StoreClient, posted: bool) -> bool:
        """After StoreLost on `link`. Its host's notice alone does not mean that it has ended."""
        noticed = self.watcher.store_host is not None and self.comm.store_host is None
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
            text = f"{call.title}: the verdict changed on its way to rank {self.comm.rank}, twice"
            return Verdict(DAMAGE, (), [self.comm.rank], message(text, []))
        if verdict.kind != CLOSED:
            return verdict
        self._wake_host()
        gone = {r: why.decode() for r, why in zip(verdict.ranks, verdict.payloads, strict=True)}
        key, number = f"{self.rounds.prefix}/report", self.number
        patience = timings.answer
        if not self.link.run(lambda store: self._elect(store, f"{key}er")):
            job = self.link.start(lambda store: await_verdict(store, key))
            if job.wait(timings.report) and (report := job.result()):
                return report
            patience = 0.0  # the reporter has failed too
        roll = self.link.run(lambda store: self.roll(store, number), timings.answer)
        own = polling.investigate(call, roll, gone, patience, closed=self.rounds.prefix)
        if (host := self.comm.store_host) is not None and gone.get(host):
            own = host_left(call, host, gone[host])  # as on ranks that come after the store's end
        return self.link.run(lambda store: propose_verdict(store, key, own), timings.answer) or own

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
        if clock.now() >= self._next_look:
            self.look_around()
            states = self.watcher.neighbours(self.comm.group_ranks)
            gone = {rank: "" for rank, state in states.items() if state == process.DEAD} | gone
            if not gone:
                self._next_look = clock.now() + timings.neighbour_interval
        return gone

    def has_met(self) -> bool:
        """Whether this rank knows in which rounds the group meets."""
        return bool(self.comm.attempt) or self.comm.has_own_store()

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

    def leave(self, exit_reason: str) -> None:
        super().leave(exit_reason)
        self.close_rounds(exit_reason)

    def close_rounds(self, exit_reason: str) -> None:
        closure = self._closure({self.comm.rank: exit_reason})

        def close_first_open_round(store: Connection) -> None:
            for number in range(max(self.number, 1), self.number + 2):
                verdict = self.rounds.propose(store, number, closure)
                if verdict and verdict.kind == CLOSED:
                    return

        with contextlib.suppress(StoreLost):
            self.link.run(close_first_open_round)

    def _may_fail_over(self) -> bool:
        return self.comm.failover is not None and self.comm.failover.is_due()

    def _post(
        self,
        call: Call,
        link: StoreClient,
        party: int,
        entry: object,
        decide: Decide,
        posted: threading.Event,
    ) -> Verdict | None:
        rounds, number, failover = self.rounds, self.number, self.comm.failover
        job = link.start(
            lambda store: rounds.take_part(store, number, party, entry, decide, posted),
            dedicated=True,
        )
        if not call.wait(job.wait):
            posted.wait(timings.store_post)  # or the report would count this rank among the absent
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
            propose_verdict(store, key, polling.investigate(call, self.roll(store, number), {}))
        if self._soon(lambda: store.has(key)) and (report := await_verdict(store, key)):
            call.log_delay(report)
        while call.comm.active is call and not self.link.closed.wait(1.0):
            pass
        for used in [host_key, key, f"{key}/asker"] if asks else [host_key]:
            if not self.link.lost:
                store.delete(used)

    def _soon(self, condition: Callable[[], object]) -> bool:
        give_up = clock.now() + timings.report
        while not condition():
            if clock.now() > give_up or self.link.closed.wait(0.1):
                return False
        return True

    def _elect(self, store: Connection, key: str) -> bool:
        return bool(unseal(store.propose(key, seal(self.comm.rank, key)), key) == self.comm.rank)

    def _closure(self, gone: dict[int, str]) -> Verdict:
        """Signed, so that a rank that finds it later can ask whether it is from this run."""
        exit_reasons = [exit_reason.encode() for exit_reason in gone.values()]
        return Verdict(CLOSED, exit_reasons, list(gone), f"{self.comm.rank} {self.watcher.mailbox}")

    def _wake_host(self) -> None:
        self._interrupted = True
        if self.host is not None:
            self.host.close()

    def _without_store(self, call: Call, lost: StoreLost) -> Verdict:
        self._wake_host()
        if isinstance(lost, LeaderAbsent):
            return Verdict(MISSING, (), self.comm.ranks[:1], f"{call.title} {lost}")
        return self._kept_report or store_lost(call, str(lost))

    def _without_threads(self, call: Call, error: NoThread) -> Verdict:
        """This rank can neither wait nor ask, so it writes the report and leaves."""
        rank, exit_reason = self.comm.rank, f"cannot start a thread ({error})"
        hint = "  Look at its limits on memory and on processes: ulimit -v, ulimit -u, pids.max."
        own = Verdict(
            MISSING, (), [rank], message(f"{call.title}: rank {rank} {exit_reason}", [hint])
        )
        report = None
        with contextlib.suppress(StoreLost):
            self.find_rounds()
            key = f"{self.rounds.prefix}/report"
            report = self.link.run(lambda store: propose_verdict(store, key, own))
            self.close_rounds(exit_reason)
        self._wake_host()
        return report or own
