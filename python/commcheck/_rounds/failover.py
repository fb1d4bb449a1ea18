"""A group that outlives the job's store moves to one that its first rank, the leader, hosts.

The leader sends the address through Gloo. On NCCL a message could pair with one of the program's,
so there the address goes through the job's store, when its host gives notice.

The store may end when only some ranks have read a verdict. Each therefore copies its last verdict
to the new store, and a rank that has none for its round posts again.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from commcheck import _torch
from commcheck._base import clock, log
from commcheck._base.text import name_exception
from commcheck._base.threads import Future
from commcheck._base.timings import timings
from commcheck._protocol.codec import seal, unseal
from commcheck._protocol.question import Answer, Question
from commcheck._protocol.verdict import Verdict
from commcheck._rounds.store import StoreRounds
from commcheck._status import questions
from commcheck._status.watcher import Watcher
from commcheck._store import server as store_server
from commcheck._store.client import Connection, StoreClient, StoreLost
from commcheck._store.server import Address

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator

OWN_PREFIX = "group"  # of the rounds in the group's own store

_TAG = 0x636F6D6E
_ADDRESS_BYTES = 128
_FOR_EVER = timedelta(days=20)  # Gloo's time-out would close the program's connections


class LeaderAbsent(StoreLost):
    """The rank that is to host the group's store has not come."""


class Reservation(NamedTuple):
    server: Any  # on the leader
    address: Address


class _Outcome(NamedTuple):
    suffix: str
    number: int
    verdict: Verdict
    time: float


class Failover:
    """It is also the subject of the watcher on the group's own store."""

    def __init__(self, comm: Communicator, reserved: Mapping[str, Reservation]) -> None:
        self.job_watcher = comm.watcher
        self._session = comm
        self._reserved = reserved
        self._on_gloo = _has_gloo(comm.live_group())
        self._last: _Outcome | None = None
        self._lock = threading.Lock()
        self._move: Future[None] | None = None
        self._invitation: Future[None] | None = None
        self._closed = False

    def is_due(self) -> bool:
        comm, watcher = self._session, self.job_watcher
        return (
            watcher.client.ended
            and watcher.client.port is not None
            and comm.watcher is watcher
            and (watcher.store_host or comm.store_host or 0) not in comm.group_ranks
            and (self._on_gloo or comm.key in self._reserved)
        )

    def remember(self, suffix: str, number: int, verdict: Verdict) -> None:
        self._last = _Outcome(suffix, number, verdict, clock.now())
        if self.job_watcher.client.lost and not self._session.has_own_store():
            with contextlib.suppress(StoreLost):
                self.job_watcher.resume()  # only a watcher that runs notices the store's end
            self.start_early()

    def start_early(self) -> None:
        """Another rank may lack a verdict, while this one is back in the program."""
        last = self._last
        if last and (
            self._session.rounds.uses_store or clock.now() - last.time < timings.verdict_life
        ):
            self._start()

    def complete(self, call: Call) -> None:
        if (move := self._start()) is None:
            return
        if not call.wait(move.wait) and not move.wait(0.2):
            raise LeaderAbsent(
                f"waited for rank {self._session.ranks[0]}, which is to host the group's store now "
                "that the job's store has ended"
            )
        move.result()
        self._session.watcher.client.run(self._copy_verdict)

    def close(self, exit_reason: str) -> None:
        give_up = clock.now() + timings.failover_leader
        if self._move is not None and self._last is not None:
            self._move.wait(timings.failover_leader)
        if self._invitation is not None:
            self._invitation.wait(give_up - clock.now())
        with self._lock:
            self._closed = True
        if self._session.has_own_store():
            self._session.watcher.retire(exit_reason, timings.store_request, self._session.ranks)

    def whereabouts(self, question: Question) -> Answer:
        return self.job_watcher.subject.whereabouts(question)

    def outlive_store(self, store: Connection, leaver: int, notice: str) -> None:
        """The group ends with its leader."""

    def needs_store(self, leaver: int, waited: float) -> bool:
        return self._session.active is not None

    def keep_reports(self, store: Connection) -> None:
        self._session.rounds.keep_report(store)

    def _start(self) -> Future[None] | None:
        with self._lock:
            if (self._move is None or not self._move.has_thread) and not self._closed:
                self._move = Future(self._relocate, deferred=True) if self.is_due() else None
            return self._move

    def _relocate(self) -> None:
        comm, old = self._session, self.job_watcher
        try:
            link = StoreClient(self._open_store())
        except (OSError, RuntimeError) as error:
            reason = f"the group could not move to a store of its own: {name_exception(error)}"
            raise StoreLost(reason) from None
        with self._lock:
            if self._closed:
                return link.close()
            watcher = Watcher(link, old.rank, old.world_size, old.who, self)
        # The leader stays at the end only for ranks that have registered.
        while not watcher.registered.wait(0.05) and not link.lost:
            pass
        link.run(self._copy_verdict, timings.verdict_life)
        with self._lock:
            if not self._closed:
                comm.watcher = watcher
        if not comm.has_own_store():
            watcher.retire("destroyed the group", 0.0, ())
        elif comm.broken is not None:
            comm.rounds.leave("gave up on the group while it had no store")
        log.logger.info("commcheck: the job's store has ended, and a group has moved to its own")

    def _open_store(self) -> Any:
        comm = self._session
        if reservation := self._reserved.get(comm.key):
            return reservation.server or store_server.connect(reservation.address)
        backend = _torch.backend(comm.live_group(), "cpu")
        if comm.group_rank == 0:
            server, address = store_server.serve(self.job_watcher.client)
            self._invitation = Future(lambda: self._invite(backend, address))
            return server
        message = _as_tensor(b"")
        backend.recv([message], 0, _TAG).wait(_FOR_EVER)
        match unseal(bytes(message.tolist()).rstrip(), comm.key):
            case [str(host), int(port)]:
                return store_server.connect((host, port))
        raise OSError("its address changed on the way")

    def _invite(self, backend: Any, address: Address) -> None:
        """Returns when the other ranks have registered in the new store."""
        comm, sends = self._session, {}
        message = _as_tensor(seal(address, comm.key))
        for group_rank in range(1, comm.size):
            with contextlib.suppress(RuntimeError):  # it has gone, which the next round reports
                sends[comm.ranks[group_rank]] = backend.send([message], group_rank, _TAG)
        for rank, send in list(sends.items()):
            try:
                send.wait(_FOR_EVER)
            except RuntimeError:
                del sends[rank]
        if self._move is not None and self._move.wait(timings.verdict_life):
            comm.watcher.client.run(lambda store: _await_ranks(store, sends), timings.verdict_life)

    def _copy_verdict(self, store: Connection) -> None:
        if (last := self._last) is not None:
            StoreRounds(OWN_PREFIX + last.suffix, 0).propose(store, last.number, last.verdict)


def reserve_stores(
    store: Connection, watcher: Watcher, leaver: int, notice: str, needless: Collection[str]
) -> dict[str, Reservation]:
    """Prepares the groups that lack both `leaver` and Gloo. `needless` has keys of groups."""
    leaders, reserved = {}, {}
    for group in _torch.live_groups():
        with contextlib.suppress(KeyError, ValueError):  # it is being destroyed
            ranks = _torch.global_ranks(group)
            if len(ranks) > 1 and leaver not in ranks and not _has_gloo(group):
                leaders[_torch.group_key(group)] = ranks[0]
    # Its own first, so that no two ranks wait for each other.
    keys = sorted(leaders.keys() - needless, key=lambda key: leaders[key] != watcher.rank)
    give_up = clock.now() + timings.failover_leader
    for key in keys:
        name = f"{key}/address/{notice}"
        if leaders[key] == watcher.rank:
            with contextlib.suppress(OSError, RuntimeError):
                reserved[key] = Reservation(*store_server.serve(watcher.client))
                store.set(name, seal(reserved[key].address, name))
            continue
        while not store.has(name) and clock.now() < give_up and _is_watching(store, leaders[key]):
            time.sleep(0.005)
        match unseal(store.peek(name), name):
            case [str(host), int(port)]:
                reserved[key] = Reservation(None, (host, port))
    return reserved


def _await_ranks(store: Connection, ranks: Collection[int]) -> None:
    give_up = clock.now() + timings.verdict_life
    for rank in ranks:
        while questions.read_registration(store, rank) is None and clock.now() < give_up:
            time.sleep(0.005)


def _is_watching(store: Connection, rank: int) -> bool:
    registration = questions.read_registration(store, rank)
    return registration is not None and not registration.exit_reason


def _has_gloo(group: ProcessGroup) -> bool:
    return _torch.backend_names(group).get("cpu") == "gloo"


def _as_tensor(line: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(line.ljust(_ADDRESS_BYTES)), dtype=torch.uint8)
