"""One rank's standing in one group, from its first checked call until the group is destroyed."""

from __future__ import annotations

import threading
import weakref
from typing import TYPE_CHECKING

from commcheck import _torch
from commcheck._base.errors import CommCheckError, MissingRankError
from commcheck._base.timings import timings
from commcheck._protocol.record import MAX_PAYLOAD
from commcheck._rounds.bootstrap import Bootstrap, release
from commcheck._rounds.interface import Rounds

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from commcheck._base.settings import Settings
    from commcheck._comm.call import Call
    from commcheck._rounds.failover import Failover
    from commcheck._status.watcher import Watcher

# What the payloads of one verdict may add up to.
_VERDICT_BYTES = 64 << 10


class Communicator:
    """A *place* is a rank's position in the group; a *rank* is always a global rank."""

    watcher: Watcher  # on the store that the group uses; a group of one rank has none
    failover: Failover | None = None

    def __init__(self, group: ProcessGroup | None = None, watcher: Watcher | None = None) -> None:
        self.ranks = [0] if group is None else _torch.global_ranks(group)
        self.group_rank = 0 if group is None else group.rank()
        self.rank = self.ranks[self.group_rank]
        self.size = len(self.ranks)
        self.group_ranks = {rank: group_rank for group_rank, rank in enumerate(self.ranks)}
        self.share = min(MAX_PAYLOAD, _VERDICT_BYTES // self.size)  # when every rank has a payload

        self.hosts: list[list[int]] = []  # the places that share memory, once known
        self.local: list[int] = []
        self.local_ranks: list[int] = []
        self.rounds = Rounds(self)
        self.key = ""
        self.attempt = ""  # the prefix of its keys in the job's store, once known
        self.store_host: int | None = None  # if a member is
        self.group_timeout = 0.0
        self.on_nccl = False
        if group is not None and watcher is not None and self.size > 1:
            # Weak, because a group that outlives its destruction breaks the next one.
            self._group = weakref.ref(group)
            self.watcher = watcher
            self.key = _torch.group_key(group)
            self.read_group_timeout()
            self.on_nccl = _torch.uses_nccl(group)
            self.rounds = Bootstrap(self)
        else:
            self.settle_on([[0]])

        self.settings: Settings | None = None
        self.turn = threading.Lock()
        self.calls = 0
        self.active: Call | None = None
        self.finished: tuple[int, bytes, float, int] | None = None  # number, site, start, thread
        self.corruptions = 0  # in a row
        self.lost_verdict = False
        self.broken: CommCheckError | None = None

    def live_group(self) -> ProcessGroup:
        group = self._group()
        if group is None:
            raise RuntimeError("the process group has been destroyed")
        return group

    def read_group_timeout(self) -> None:
        """The program can change it, and Inductor extends it."""
        if self.key and (group := self._group()) is not None:
            self.group_timeout = _torch.timeout_of(group)

    def settle_on(self, hosts: list[list[int]]) -> None:
        self.local = next(group_ranks for group_ranks in hosts if self.group_rank in group_ranks)
        self.local_ranks = [self.ranks[group_rank] for group_rank in self.local]
        self.hosts = hosts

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
        attempt, self.attempt = self.attempt, ""
        if attempt and self.hosts and self.active is None and not self.has_own_store():
            last_round = self.rounds.number
            job = self.watcher.client.start(lambda store: release(store, self, attempt, last_round))
            job.wait(timings.release_keys)

    def has_own_store(self) -> bool:
        return self.failover is not None and self.watcher is not self.failover.job_watcher

    def close(self, exit_reason: str) -> None:
        self.leave(exit_reason)
        self.release_keys()
        if self.failover is not None:
            self.failover.close(exit_reason)
        if self.active is None:
            self.rounds = Rounds(self)  # gives back the segment without waiting for the collector
