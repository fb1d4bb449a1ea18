"""A call in which one rank works for as long as it likes, while the others wait.

The deadline then counts from the worker's last sign of life. Ranks on its machine see its process,
even while it holds the GIL. They and the worker vouch for it in the store, for the other machines.
"""

import math
import threading
import uuid
from collections.abc import Callable
from typing import Any

from commcheck._base import clock
from commcheck._base.process import RUNNING
from commcheck._base.threads import Future
from commcheck._comm.call import Call
from commcheck._store.client import Connection

_LOOKS_PER_TIMEOUT = 8


class KeepaliveCall(Call):
    """An explicit time-out stays what it is for every call: a limit on the whole."""

    _heard = 0.0
    _working = False
    _last_word = b""

    @property
    def timeout(self) -> float:
        return math.inf if self._working else super().timeout

    @property
    def remaining(self) -> float:
        return max(self.started, self._heard) + super().timeout - clock.now()

    def run_on(self, worker: int, work: Callable[[], Any]) -> Any:
        """A round that the rank at place `worker` joins after `work`. Only it gets the result."""
        comm = self.comm
        patient = self._timeout is None and comm.size > 1
        over = threading.Event()
        if patient:
            interval = min(self.timeout / _LOOKS_PER_TIMEOUT, 60.0)
            self._heard, self._working = clock.now(), True
            Future(lambda: self._keep_watch(comm.ranks[worker], interval, over))
        try:
            result = self._step_out(work, patient) if comm.group_rank == worker else None
            self.step("run")
        finally:
            over.set()
            self._working = False
        if patient:
            self._heard = clock.now()
        return result

    def _step_out(self, work: Callable[[], Any], patient: bool) -> Any:
        comm = self.comm
        comm.active = None  # so that reports show where the work is, not a rank that waits
        try:
            result = work()
        finally:
            comm.active = self
            if patient:
                self._heard = clock.now()
        if (broken := comm.broken) is not None:  # the work has destroyed the group
            self.fail(type(broken)(f"{self.title}: {broken}", broken.ranks, False))
        return result

    def _keep_watch(self, worker: int, interval: float, over: threading.Event) -> None:
        comm, watcher = self.comm, self.comm.watcher
        request: Future[None] | None = None
        while not over.wait(interval):
            who = watcher.neighbour(worker)
            seen = worker == comm.rank or (who is not None and who.state(watcher.who) == RUNNING)
            if seen:
                self._heard = clock.now()
            if request is None or request.wait(0):
                request = watcher.client.start(self._vouch if seen else self._listen)

    def _vouch(self, store: Connection) -> None:
        store.set(f"{self.comm.key}/alive", uuid.uuid4().bytes)

    def _listen(self, store: Connection) -> None:
        if not self._last_word:
            self.comm.watcher.meet_neighbours(store)  # the worker may be one, not yet known
        word = store.peek(f"{self.comm.key}/alive")
        if word != self._last_word:
            self._last_word, self._heard = word, clock.now()
