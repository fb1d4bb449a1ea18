"""What rounds in the store have in common: waiting, giving up, and agreeing on one report."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from commcheck._base import Deadline, NoThread, message, process, timings
from commcheck._native.host import SegmentRounds
from commcheck._protocol import (
    CLOSED,
    DAMAGE,
    MISSING,
    STALE,
    Membership,
    Verdict,
    seal,
    unpack_verdict,
    unseal,
)
from commcheck._rounds.failover import LeaderAbsent
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.interface import WARNING, Rounds, Waiter
from commcheck._rounds.store import Decide, StoreRounds, await_verdict, propose_verdict
from commcheck._status import Watcher, host_left, investigate, store_lost
from commcheck._store import Connection, StoreClient, StoreLost, elect

T = TypeVar("T")


class StoreBackedRounds(Rounds):
    uses_store = True
    suffix = ""  # of the prefix of its rounds

    def __init__(self, members: Membership, store: GroupStore, parties: int) -> None:
        super().__init__(members)
        self.store = store
        self._parties = parties
        self._interrupted = False
        self._next_look = Deadline(0.0)
        self._kept_report: Verdict | None = None

    @property
    def watcher(self) -> Watcher:
        return self.store.watcher

    @property
    def client(self) -> StoreClient:
        return self.store.watcher.client

    @property
    def has_links(self) -> bool:
        return False

    @property
    def rounds(self) -> StoreRounds:
        return StoreRounds(self.store.prefix + self.suffix, self._parties)

    def arrived(self, store: Connection, number: int) -> dict[int, str]:
        """Where the ranks wait that have posted in a round."""
        raise NotImplementedError

    def take_part(self, waiter: Waiter, signature: bytes, payload: bytes, source: int) -> Verdict:
        raise NotImplementedError

    def meet(
        self, waiter: Waiter, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        return self.with_store(waiter, lambda: self.take_part(waiter, signature, payload, source))

    def with_store(self, waiter: Waiter, work: Callable[[], T]) -> T | Verdict:
        """The result of `work`, or the verdict on a store or a thread that cannot be had."""
        try:
            self.store.reach(waiter)
            return work()
        except StoreLost as lost:
            return self._without_store(waiter, lost)
        except NoThread as error:
            return self._without_threads(waiter, error)

    def may_retry(self, client: StoreClient, posted: bool) -> bool:
        """After StoreLost on `client`. Its host's notice alone does not mean that it has ended."""
        noticed = self.watcher.store_host is not None and self.store.host is None
        return self.store.must_move() or client is not self.client or (noticed and not posted)

    def post(self, waiter: Waiter, own: Mapping[int, object], decide: Decide) -> Verdict | None:
        """A rank that leads a host also hands the verdict to the others there."""
        while True:
            client, posted = self.client, threading.Event()
            try:
                verdict = self._post(waiter, client, own, decide, posted)
                break
            except StoreLost:
                if not self.may_retry(client, posted.is_set()):
                    raise
            self.store.reach(waiter)
        if self.host is not None and (verdict is None or verdict.kind != CLOSED):
            self.host.publish(seal(verdict and verdict.pack(), str(self.number)))
        return verdict

    def follow(self, waiter: Waiter, host: SegmentRounds, decide: Decide) -> Verdict | None:
        """The verdict of a round in which the host's leader posts for this rank."""
        waiter.wait(lambda seconds: host.wait_published(seconds) or self._decided_without_leader())
        # In a round that is decided, giving up only reads the store's copy of the verdict.
        return self.published(host) or self.give_up(decide)

    def published(self, host: SegmentRounds) -> Verdict | None:
        return unpack_verdict(unseal(host.published(), str(self.number)))

    def give_up(self, decide: Decide) -> Verdict | None:
        number, closure = self.number, self._closure(self.gone())
        return self.client.run(lambda store: self.rounds.give_up(store, number, decide, closure))

    def settle(self, waiter: Waiter, verdict: Verdict | None) -> Verdict:
        """Turns a closed round into the report that all ranks raise."""
        if verdict is None:
            text = (
                f"{waiter.title}: the verdict changed on its way to rank {self.members.rank}, twice"
            )
            return Verdict(DAMAGE, (), [self.members.rank], message(text, []))
        if verdict.kind != CLOSED:
            return verdict
        self._wake_host()
        gone = {r: why.decode() for r, why in zip(verdict.ranks, verdict.payloads, strict=True)}
        key, number = f"{self.rounds.prefix}/report", self.number
        seconds = timings.answer
        if not self.client.run(lambda store: elect(store, f"{self.rounds.prefix}/reporter")):
            future = self.client.start(lambda store: await_verdict(store, key))
            if future.wait(timings.report) and (report := future.result()):
                return report
            seconds = 0.0  # the reporter has failed too
        arrived = self.client.run(lambda store: self.arrived(store, number), timings.answer)
        own = investigate(
            self.watcher, self.members, waiter, arrived, gone, seconds, closed=self.rounds.prefix
        )
        if (host := self.store.host) is not None and gone.get(host):
            own = host_left(waiter.title, host, gone[host])  # as on ranks that find the store gone
        return (
            self.client.run(lambda store: propose_verdict(store, key, own), timings.answer) or own
        )

    def abandon(self, waiter: Waiter) -> Verdict:
        self.number += 1
        rounds, number, closure = self.rounds, self.number, self._closure(self.gone())
        try:
            verdict = self.client.run(lambda store: rounds.propose(store, number, closure))
            return self.settle(waiter, verdict or closure)
        except StoreLost as lost:
            return self._without_store(waiter, lost)

    def closed(self) -> bool:
        return self._interrupted or super().closed()

    def gone(self) -> dict[int, str]:
        gone = super().gone()
        if self._next_look.expired:
            self.find_neighbours()
            states = self.watcher.neighbours(self.members.group_ranks)
            gone = {rank: "" for rank, state in states.items() if state == process.DEAD} | gone
            if not gone:
                self._next_look = Deadline(timings.neighbour_interval)
        return gone

    def find_prefix(self) -> None:
        """Learns the rounds' prefix without taking part, for a rank that is about to leave."""

    def find_neighbours(self) -> None:
        """A chance to learn of more ranks on this machine."""

    def interrupt(self, closed: str) -> None:
        if self.store.prefix and closed == self.rounds.prefix:
            self._wake_host()

    def keep_report(self, store: Connection) -> None:
        if self.store.prefix and store.has(key := f"{self.rounds.prefix}/report"):
            self._kept_report = await_verdict(store, key)

    def warn(self, waiter: Waiter) -> None:
        if self.number and (self.host is None or self.host.claim(WARNING, waiter.warning_number)):
            number = self.number + bool(waiter.moving)
            self.client.start(lambda store: self._warn(store, waiter, number))

    def leave(self, exit_reason: str) -> None:
        super().leave(exit_reason)
        self.close_rounds(exit_reason)

    def close_rounds(self, exit_reason: str) -> None:
        closure = self._closure({self.members.rank: exit_reason})

        def close_first_open_round(store: Connection) -> None:
            for number in range(max(self.number, 1), self.number + 2):
                verdict = self.rounds.propose(store, number, closure)
                if verdict and verdict.kind == CLOSED:
                    return

        with contextlib.suppress(StoreLost):
            self.client.run(close_first_open_round)

    def _post(
        self,
        waiter: Waiter,
        client: StoreClient,
        own: Mapping[int, object],
        decide: Decide,
        posted: threading.Event,
    ) -> Verdict | None:
        rounds, number = self.rounds, self.number
        future = client.start(
            lambda store: rounds.take_part(store, number, own, decide, posted),
            dedicated=not self.has_links,  # a fault is no time for a new connection
        )
        if not waiter.wait(future.wait):
            posted.wait(timings.store_post)  # or the report would count this rank among the absent
            return self.give_up(decide)
        verdict = future.result()
        if verdict is not None and verdict.kind != STALE:
            self.store.remember(self.suffix, number, verdict)
        return verdict

    def _leader_is_stopped(self) -> bool:
        return process.STOPPED in self.watcher.neighbours(self.members.local_ranks[:1]).values()

    def _decided_without_leader(self) -> bool:
        """A leader that is stopped after it has posted must not make its followers late too."""
        if not self._leader_is_stopped():
            return False
        return self.client.run(lambda store: self.rounds.verdict(store, self.number)) is not None

    def _warn(self, store: Connection, waiter: Waiter, number: int) -> None:
        """One rank a host logs, and one of those does the asking for all."""
        key = f"{self.rounds.prefix}/warning/{waiter.warning_number}"
        host_key = f"{key}/{process.memory_domain()}"
        if not elect(store, host_key):
            return
        if asks := elect(store, f"{key}/asker"):
            arrived = self.arrived(store, number)
            own = investigate(self.watcher, self.members, waiter, arrived, {}, timings.answer)
            propose_verdict(store, key, own)
        closed = self.client.closed
        came = Deadline(timings.report).wait(lambda seconds: store.has(key) or closed.wait(seconds))
        if came and not closed.is_set() and (report := await_verdict(store, key)):
            waiter.log_delay(report)
        while waiter.is_active and not closed.wait(timings.answer):
            pass
        for used in [host_key, key, f"{key}/asker"] if asks else [host_key]:
            if not self.client.lost:
                store.delete(used)

    def _closure(self, gone: dict[int, str]) -> Verdict:
        """Signed, so that a rank that finds it later can ask whether it is from this run."""
        exit_reasons = [exit_reason.encode() for exit_reason in gone.values()]
        return Verdict(
            CLOSED, exit_reasons, list(gone), f"{self.members.rank} {self.watcher.mailbox}"
        )

    def _wake_host(self) -> None:
        self._interrupted = True
        if self.host is not None:
            self.host.close()

    def _without_store(self, waiter: Waiter, lost: StoreLost) -> Verdict:
        self._wake_host()
        if isinstance(lost, LeaderAbsent):
            return Verdict(MISSING, (), self.members.ranks[:1], f"{waiter.title} {lost}")
        if self._kept_report:
            return self._kept_report
        verdict, waiter.cause = store_lost(
            waiter.title, self.watcher, self.members, self.store.host, str(lost)
        )
        return verdict

    def _without_threads(self, waiter: Waiter, error: NoThread) -> Verdict:
        """This rank can neither wait nor ask, so it writes the report and leaves."""
        rank, exit_reason = self.members.rank, f"cannot start a thread ({error})"
        hint = "  Look at its limits on memory and on processes: ulimit -v, ulimit -u, pids.max."
        own = Verdict(
            MISSING, (), [rank], message(f"{waiter.title}: rank {rank} {exit_reason}", [hint])
        )
        report = None
        with contextlib.suppress(StoreLost):
            self.find_prefix()
            key = f"{self.rounds.prefix}/report"
            report = self.client.run(lambda store: propose_verdict(store, key, own))
            self.close_rounds(exit_reason)
        self._wake_host()
        return report or own
