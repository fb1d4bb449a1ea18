"""A call in which one rank works for as long as it likes, while the others wait.

The deadline then counts from the worker's last sign of life. Ranks on its machine see its process,
even while it holds the GIL. For other machines, they and the worker post a heartbeat in the store.
"""

import math
import threading
import uuid
from collections.abc import Callable
from typing import Any

from commcheck._base import RUNNING, Future, clock, timings
from commcheck._comm.call import Call
from commcheck._store import Connection

_LOOKS_PER_TIMEOUT = 8


class KeepaliveCall(Call):
    """An explicit time-out stays what it is for every call: a limit on the whole."""

    _heard = 0.0
    _working = False
    _last_beat = b""

    @property
    def timeout(self) -> float:
        return math.inf if self._working else super().timeout

    @property
    def remaining(self) -> float:
        return max(self.started, self._heard) + super().timeout - clock.now()

    def run_on(self, worker: int, work: Callable[[], Any]) -> Any:
        """A round that group rank `worker` joins after `work`. Only it gets the result."""
        comm = self.comm
        keeps_alive = self._timeout is None and comm.size > 1
        over = threading.Event()
        if keeps_alive:
            interval = min(self.timeout / _LOOKS_PER_TIMEOUT, timings.longest_keepalive)
            self._heard, self._working = clock.now(), True
            Future(lambda: self._follow_worker(comm.ranks[worker], interval, over))
        try:
            result = self._work(work, keeps_alive) if comm.group_rank == worker else None
            self.step("run")
        finally:
            over.set()
            self._working = False
        if keeps_alive:
            self._heard = clock.now()
        return result

    def _work(self, work: Callable[[], Any], keeps_alive: bool) -> Any:
        comm = self.comm
        comm.active = None  # so that reports show where the work is, not a rank that waits
        try:
            result = work()
        finally:
            comm.active = self
            if keeps_alive:
                self._heard = clock.now()
        if (broken := comm.broken) is not None:  # the work has destroyed the group
            self.fail(type(broken)(f"{self.title}: {broken}", broken.ranks, False))
        return result

    def _follow_worker(self, worker: int, interval: float, over: threading.Event) -> None:
        comm, watcher = self.comm, self.comm.watcher
        request: Future[None] | None = None
        while not over.wait(interval):
            who = watcher.neighbour(worker)
            seen = worker == comm.rank or (who is not None and who.state(watcher.who) == RUNNING)
            if seen:
                self._heard = clock.now()
            if request is None or request.wait(0):
                request = watcher.client.start(
                    self._post_heartbeat if seen else self._read_heartbeat
                )

    def _post_heartbeat(self, store: Connection) -> None:
        store.set(f"{self.comm.key}/alive", uuid.uuid4().bytes)

    def _read_heartbeat(self, store: Connection) -> None:
        if not self._last_beat:
            self.comm.watcher.find_neighbours(store)  # the worker may be one, not yet known
        beat = store.peek(f"{self.comm.key}/alive")
        if beat != self._last_beat:
            self._last_beat, self._heard = beat, clock.now()
