"""The guards' keys in the job's store, and whether the store can be reached."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from commcheck._base import Future, timings
from commcheck._store import Connection, StoreLost, election

if TYPE_CHECKING:
    from commcheck._guard.compare.exchange import HashExchange
    from commcheck._native.guard import Entry
    from commcheck._status import Watcher

T = TypeVar("T")


class SharedState:
    def __init__(self, watcher: Watcher, exchange: HashExchange, epoch: int) -> None:
        """`epoch` counts the default groups that this process has had."""
        self.watcher = watcher
        self.epoch = epoch
        self._exchange = exchange
        self._unanswered: Future[bool] | None = None

    @property
    def run(self) -> str:
        """Empty until the guards have met."""
        return self._exchange.run

    @property
    def trouble(self) -> str:
        """Why the store is out of reach, for good or for now."""
        if self._unanswered is not None and self._unanswered.wait(0):
            self._unanswered = None
        return self.watcher.client.lost or ("it gives no answer" if self._unanswered else "")

    def is_agreed(self, entry: Entry) -> bool:
        return self._exchange.agreed(entry)

    def posted(self, key: int) -> dict[int, bool]:
        return self._exchange.posted(key)

    def probe(self) -> None:
        """Finds out whether silence is the store's. If so, nothing is asked until it answers."""
        if not self.trouble:
            job = self.watcher.client.start(lambda store: store.has("guard"))
            if not job.wait(timings.answer):
                self._unanswered = job

    def request(self, name: str, work: Callable[[Connection, str], T]) -> T:
        """`work` gets the key of that name. Raises StoreLost."""
        if trouble := self.trouble:
            raise StoreLost(trouble)
        key = f"guard/{self.run or f'{self.watcher.who.restart}-{self.epoch}'}/{name}"
        return self.watcher.client.run(lambda store: work(store, key))

    def is_first(self, duty: str) -> bool:
        """True on one of the ranks that ask. Raises StoreLost."""
        return self.request(duty, election.elect)

    def take_turn(self, duty: str, seen: int) -> tuple[bool, int]:
        """Whether no other rank has taken a turn since turn `seen`, and the latest turn."""
        try:
            return self.request(duty, lambda store, key: election.take_turn(store, key, seen))
        except StoreLost:
            return True, seen
