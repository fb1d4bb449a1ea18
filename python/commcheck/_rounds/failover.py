"""A group that outlives the job's store moves to one that its first rank, the leader, hosts.

The leader sends the address through Gloo. On NCCL a message could pair with one of the program's,
so there the address goes through the job's store, when its host gives notice.

The store may end when only some ranks have read a verdict. Each therefore copies its last verdict
to the new store, and a rank that has none for its round posts again.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from commcheck import _torch
from commcheck._base import Deadline, Future, log, name_exception, settings, timings
from commcheck._protocol import Membership, Verdict, seal, unseal
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.interface import Waiter
from commcheck._rounds.store import StoreRounds
from commcheck._status import Watched, Watcher, questions
from commcheck._store import Address, Connection, StoreClient, StoreLost, connect, serve

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_OWN_PREFIX = "group"  # of the rounds in the group's own store
_TAG = 0x636F6D6E
_ADDRESS_BYTES = 128
_FOR_EVER = timedelta(days=20)  # Gloo's time-out would close the program's connections


class LeaderAbsent(StoreLost):
    """The rank that is to host the group's store has not come."""


class Reservation(NamedTuple):
    server: Any  # on the leader
    address: Address


class _LastVerdict(NamedTuple):
    suffix: str
    number: int
    verdict: Verdict
    needed: Deadline  # until when another rank may lack it


class FailoverStore(GroupStore):
    """The store of a subgroup."""

    def __init__(
        self,
        watcher: Watcher,
        members: Membership,
        live_group: Callable[[], ProcessGroup],
        reserved: Mapping[str, Reservation],
        watched: Watched,
        on_move: Callable[[], None],
    ) -> None:
        """The group's own store gets a watcher of its own, which answers for `watched`."""
        super().__init__(watcher)
        self._job_watcher = watcher
        self._members = members
        self._live_group = live_group
        self._reserved = reserved
        self._watched = watched
        self._on_move = on_move
        self._on_gloo = _has_gloo(live_group())
        self._last: _LastVerdict | None = None
        self._lock = threading.Lock()
        self._move: Future[None] | None = None
        self._invitation: Future[None] | None = None
        self._closed = False

    @property
    def has_moved(self) -> bool:
        return self.watcher is not self._job_watcher

    @property
    def prefix(self) -> str:
        return _OWN_PREFIX if self.has_moved else self.attempt

    def must_move(self) -> bool:
        watcher = self._job_watcher
        return (
            watcher.client.ended
            and watcher.client.port is not None
            and not self.has_moved
            and settings.allows_ports()
            and (watcher.store_host or self.host or 0) not in self._members.group_ranks
            and (self._on_gloo or self._members.key in self._reserved)
        )

    def reach(self, waiter: Waiter) -> None:
        tried = self.watcher
        try:
            tried.resume()
        except StoreLost:
            # In this order, since another thread may finish the move at any moment.
            if not self.must_move() and self.watcher is tried:
                raise
        if not self.must_move() or (move := self._start()) is None:
            return
        if not waiter.wait(move.wait) and not move.wait(timings.failover_grace):
            raise LeaderAbsent(
                f"waited for rank {self._members.ranks[0]}, which is to host the group's store now "
                "that the job's store has ended"
            )
        move.result()
        self.watcher.client.run(self._copy_verdict)

    def remember(self, suffix: str, number: int, verdict: Verdict) -> None:
        self._last = _LastVerdict(suffix, number, verdict, Deadline(timings.verdict_life))
        if self._job_watcher.client.lost and not self.has_moved:
            with contextlib.suppress(StoreLost):
                self._job_watcher.resume()  # only a watcher that runs notices the store's end
            self._start()

    def move_early(self, in_use: bool) -> None:
        """Another rank may lack a verdict, while this one is back in the program."""
        if self._last and (in_use or not self._last.needed.expired):
            self._start()

    def close(self, exit_reason: str) -> None:
        deadline = Deadline(timings.failover_leader)
        if self._move is not None and self._last is not None:
            self._move.wait(deadline.remaining)
        if self._invitation is not None:
            self._invitation.wait(deadline.remaining)
        with self._lock:
            self._closed = True
        if self.has_moved:
            self.watcher.stop(exit_reason, timings.store_request, self._members.ranks)

    def _start(self) -> Future[None] | None:
        with self._lock:
            if (self._move is None or not self._move.has_thread) and not self._closed:
                self._move = Future(self._relocate, deferred=True) if self.must_move() else None
            return self._move

    def _relocate(self) -> None:
        old = self._job_watcher
        try:
            client = StoreClient(self._open_store())
        except (OSError, RuntimeError) as error:
            reason = f"the group could not move to a store of its own: {name_exception(error)}"
            raise StoreLost(reason) from None
        with self._lock:
            if self._closed:
                return client.close()
            watcher = Watcher(client, old.rank, old.world_size, old.who, self._watched)
        # The leader stays at the end only for ranks that have registered.
        watcher.await_registration()
        client.run(self._copy_verdict, timings.verdict_life)
        with self._lock:
            if not self._closed:
                self.watcher = watcher
        if self.has_moved:
            self._on_move()
        else:
            watcher.stop("destroyed the group", 0.0, ())
        log.logger.info("commcheck: the job's store has ended, and a group has moved to its own")

    def _open_store(self) -> Any:
        members = self._members
        if reservation := self._reserved.get(members.key):
            return reservation.server or connect(reservation.address)
        backend = _torch.backend(self._live_group(), "cpu")
        if members.group_rank == 0:
            server, address = serve(self._job_watcher.client)
            self._invitation = Future(lambda: self._invite(backend, address))
            return server
        message = _as_tensor(b"")
        backend.recv([message], 0, _TAG).wait(_FOR_EVER)
        match unseal(bytes(message.tolist()).rstrip(), members.key):
            case [str(host), int(port)]:
                return connect((host, port))
        raise OSError("its address changed on the way")

    def _invite(self, backend: Any, address: Address) -> None:
        """Returns when the other ranks have registered in the new store."""
        members, sends = self._members, {}
        message = _as_tensor(seal(address, members.key))
        for group_rank in range(1, members.size):
            with contextlib.suppress(RuntimeError):  # it has gone, which the next round reports
                sends[members.ranks[group_rank]] = backend.send([message], group_rank, _TAG)
        for rank, send in list(sends.items()):
            try:
                send.wait(_FOR_EVER)
            except RuntimeError:
                del sends[rank]
        if self._move is not None and self._move.wait(timings.verdict_life):
            self.watcher.client.run(lambda store: _await_ranks(store, sends), timings.verdict_life)

    def _copy_verdict(self, store: Connection) -> None:
        if (last := self._last) is not None:
            StoreRounds(_OWN_PREFIX + last.suffix, 0).propose(store, last.number, last.verdict)


def reserve_stores(
    store: Connection, watcher: Watcher, leaver: int, notice: str, needless: Collection[str]
) -> dict[str, Reservation]:
    """Prepares the groups that lack both `leaver` and Gloo. `needless` has keys of groups."""
    leaders, reserved = {}, {}
    for group in _torch.live_groups() if settings.allows_ports() else ():
        with contextlib.suppress(KeyError, ValueError):  # it is being destroyed
            ranks = _torch.global_ranks(group)
            if len(ranks) > 1 and leaver not in ranks and not _has_gloo(group):
                leaders[_torch.group_key(group)] = ranks[0]
    # Its own first, so that no two ranks wait for each other.
    keys = sorted(leaders.keys() - needless, key=lambda key: leaders[key] != watcher.rank)
    deadline = Deadline(timings.failover_leader)
    for key in keys:
        name = f"{key}/address/{notice}"
        if leaders[key] == watcher.rank:
            with contextlib.suppress(OSError, RuntimeError):
                reserved[key] = Reservation(*serve(watcher.client))
                store.set(name, seal(reserved[key].address, name))
            continue
        for _ in deadline.attempts():
            if store.has(name) or not _is_watching(store, leaders[key]):
                break
        match unseal(store.peek(name), name):
            case [str(host), int(port)]:
                reserved[key] = Reservation(None, (host, port))
    return reserved


def _await_ranks(store: Connection, ranks: Collection[int]) -> None:
    deadline = Deadline(timings.verdict_life)
    for rank in ranks:
        deadline.poll(functools.partial(questions.read_registration, store, rank))


def _is_watching(store: Connection, rank: int) -> bool:
    registration = questions.read_registration(store, rank)
    return registration is not None and not registration.exit_reason


def _has_gloo(group: ProcessGroup) -> bool:
    return _torch.backend_names(group).get("cpu") == "gloo"


def _as_tensor(line: bytes) -> Any:
    import torch

    return torch.frombuffer(bytearray(line.ljust(_ADDRESS_BYTES)), dtype=torch.uint8)
