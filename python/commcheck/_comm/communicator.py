"""One rank's state in one group, from its first checked call until the group is destroyed."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from commcheck import _torch
from commcheck._base import CommCheckError, MissingRankError, Settings, timings
from commcheck._protocol import Answer, Membership, Question, Verdict
from commcheck._rounds import (
    Bootstrap,
    FailoverStore,
    GroupStore,
    Reservation,
    Rounds,
    Waiter,
    release,
)
from commcheck._status import Watched, Watcher
from commcheck._store import Connection

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# What the payloads of one verdict may add up to.
_VERDICT_BYTES = 64 << 10


class ActiveCall(Waiter, Protocol):
    """What the watcher reads of the call that a communicator is in."""

    thread: int
    waiting: bool
    waited: float


class Communicator:
    rounds: Rounds
    store: GroupStore  # a group of one rank has none

    def __init__(
        self,
        group: ProcessGroup | None = None,
        watcher: Watcher | None = None,
        reserved: Mapping[str, Reservation] | None = None,
        key_prefix: str = "",
    ) -> None:
        """With `reserved`, a subgroup outlives the job's store.

        `key_prefix` makes it private, with links that only form a tree.
        """
        self.settings: Settings | None = None
        self.is_private = bool(key_prefix)  # its calls and errors are not the program's
        self.turn = threading.Lock()
        self.calls = 0
        self.active: ActiveCall | None = None
        self.finished: tuple[int, bytes, float, int] | None = None  # number, site, start, thread
        self.corruptions = 0  # in a row
        self.lost_verdict = False
        self.broken: CommCheckError | None = None
        self.group_timeout = 0.0
        self.on_nccl = False

        ranks = [0] if group is None else _torch.global_ranks(group)
        if group is None or watcher is None or len(ranks) == 1:
            self._use(Rounds(Membership("", ranks, 0, [[0]])))
            return
        # Weak, because a group that outlives its destruction breaks the next one.
        self._group = weakref.ref(group)
        members = Membership(key_prefix + _torch.group_key(group), ranks, group.rank())
        if reserved is not None and members.size < watcher.world_size:
            watched = _OnOwnStore(self, watcher.watched)
            self.store = FailoverStore(
                watcher, members, self.live_group, reserved, watched, self._after_failover
            )
        else:
            self.store = GroupStore(watcher)
        self._use(Bootstrap(members, self.store, tree_only=bool(key_prefix)))
        self.read_group_timeout()
        self.on_nccl = _torch.uses_nccl(group)

    @property
    def watcher(self) -> Watcher:
        """That of the store which the group uses."""
        return self.store.watcher

    def bootstrap(self, waiter: Waiter) -> Verdict | None:
        """Finds the `hosts` and the rounds that suit them, or returns why it could not."""
        outcome = self.rounds.run(waiter) if isinstance(self.rounds, Bootstrap) else self.rounds
        if isinstance(outcome, Verdict):
            return outcome
        self._use(outcome)
        return None

    def live_group(self) -> ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def read_group_timeout(self) -> None:
        """The program can change it, and Inductor extends it."""
        if self.key and (group := self._group()) is not None:
            self.group_timeout = _torch.timeout_of(group)

    def break_with(self, error: CommCheckError) -> None:
        error.group_usable = False
        # A copy, because the error's traceback would keep the caller's frames alive.
        self.broken = self.broken or type(error)(str(error), error.ranks, False)

    def leave(self, exit_reason: str) -> None:
        if self.size > 1 and self.broken is None:
            self.break_with(MissingRankError(f"rank {self.rank} {exit_reason}", [self.rank]))
            self.rounds.leave(exit_reason)

    def release_keys(self) -> None:
        """This rank needs the group's keys no more. The last one to say so deletes them."""
        if not self.turn.locked():
            self.rounds.close()
        attempt, self.store.attempt = self.store.attempt, ""
        if attempt and self.hosts and self.active is None and not self.store.has_moved:
            members, last_round = self.rounds.members, self.rounds.number
            future = self.watcher.client.start(lambda s: release(s, members, attempt, last_round))
            future.wait(timings.release_keys)

    def close(self, exit_reason: str) -> None:
        if self.size == 1:
            return
        self.leave(exit_reason)
        self.release_keys()
        self.store.close(exit_reason)
        if self.active is None:
            self.rounds = Rounds(self.rounds.members)  # frees the segment without the collector

    def _use(self, rounds: Rounds) -> None:
        """The membership's facts are copied, because every call reads them."""
        members = rounds.members
        self.key, self.ranks, self.size = members.key, members.ranks, members.size
        self.rank, self.group_rank = members.rank, members.group_rank
        self.group_ranks = members.group_ranks
        self.hosts, self.local, self.local_ranks = members.hosts, members.local, members.local_ranks
        self.share = min(rounds.max_payload, _VERDICT_BYTES // self.size)  # when all have a payload
        self.rounds = rounds

    def _after_failover(self) -> None:
        if self.broken is not None:
            self.rounds.leave("gave up on the group while it had no store")


class _OnOwnStore:
    """What the watcher of a group's own store answers for."""

    def __init__(self, comm: Communicator, rank: Watched) -> None:
        self._comm = comm
        self._rank = rank

    def describe(self, question: Question) -> Answer:
        return self._rank.describe(question)

    def prepare_failover(self, store: Connection, leaver: int, notice: str) -> None:
        """The group ends with its leader."""

    def needs_store(self, leaver: int, waited: float) -> bool:
        return self._comm.active is not None

    def keep_reports(self, store: Connection) -> None:
        self._comm.rounds.keep_report(store)
