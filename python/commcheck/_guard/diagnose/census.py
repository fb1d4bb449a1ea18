"""The line at start-up that says how many ranks are guarded, and names those that are not."""

from __future__ import annotations

import contextlib
import logging
import math

from commcheck._base import clock, log, name_ranks, timings
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.model.modes import modes
from commcheck._status import polling
from commcheck._store import StoreLost


class Census:
    def __init__(self, shared: SharedState) -> None:
        self.due = math.inf  # when ranks that have not met the others are taken to have no guard
        self._shared = shared
        self._watcher = shared.watcher
        self._complete = False

    def tick(self, closing: bool = False) -> None:
        if self._shared.run:
            complete, self._complete = self._complete, True
            if not complete and self._watcher.rank == 0 and log.logger.level <= logging.INFO:
                log.write(self._count(self._watcher.world_size))
        elif self.due < math.inf and (closing or clock.now() >= self.due):
            self.due = math.inf
            with contextlib.suppress(StoreLost):
                self._name_unguarded()

    def _name_unguarded(self) -> None:
        watcher, size = self._watcher, self._watcher.world_size
        if watcher.rank != 0 and (self._guarded([0]) or not self._shared.is_first("census")):
            return
        guarded = self._guarded([rank for rank in range(size) if rank != watcher.rank])
        if others := set(range(size)) - guarded - {watcher.rank}:
            verb = "has" if len(others) == 1 else "have"
            log.warn(
                f"{self._count(size - len(others))}; {name_ranks(others)} {verb} not started a "
                "guard. Set COMMCHECK_GUARD=1 for every rank."
            )

    def _guarded(self, ranks: list[int]) -> set[int]:
        statuses = polling.look_for(self._watcher, ranks, {}, {}, timings.answer, met=False)
        return {rank for rank, status in statuses.items() if "guard" in status.answer}

    def _count(self, guarded: int) -> str:
        names = [name for name in ("strict", "data") if getattr(modes, name)]
        verb = "is" if guarded == 1 else "are"
        text = f"commcheck: {guarded} of {self._watcher.world_size} ranks {verb} guarded"
        return text + (f" ({', '.join(names)})" if names else "")
