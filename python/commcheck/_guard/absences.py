"""Warnings of ranks that hold up a call. Many ranks may notice an absence, and one logs it."""

from __future__ import annotations

import logging
import zlib
from typing import TYPE_CHECKING

from commcheck._agreement import inquiry
from commcheck._agreement.process import DEAD
from commcheck._agreement.store import Connection, StoreLost
from commcheck._guard.hearing import Hearing
from commcheck._guard.journal import title

if TYPE_CHECKING:
    from commcheck._agreement.watcher import Watcher
    from commcheck._guard.exchange import Exchange

_ENDED = "killed or finished: its process is gone, and the job's store is lost"

_log = logging.getLogger("commcheck")


class Absences:
    def __init__(self, watcher: Watcher, exchange: Exchange) -> None:
        self._watcher = watcher
        self._exchange = exchange
        self._covered: dict[str, int] = {}  # by topic, the last call that needs no more warning
        self._told_without_store: set[str] = set()

    def warn_of_lateness(self, hearing: Hearing) -> None:
        if not (absent := hearing.holding_up()):
            return
        try:
            if not self._is_news("late", hearing, absent):
                return
        except StoreLost:
            pass  # Each rank speaks for itself.
        _log.warning("commcheck guard: still waiting: %s", hearing.report(absent).message)

    def warn_of_silence(self, hearing: Hearing, late: bool) -> None:
        """Names dead ranks, and once the call is `late` all silent ones.

        It is no fault, because a rank may have made the call before it fell silent.
        """
        watcher = self._watcher
        # Silence means nothing before the guards have met, or after the store's host has finished.
        if not self._exchange.run or watcher.store_host is not None:
            return
        if len(hearing.accounts) > 1:  # Their answers came through the store.
            self._told_without_store.clear()
        silent = hearing.silent()
        dead = [rank for rank in silent if hearing.sightings[rank].state == DEAD]
        kind = "dead" if dead else "silent"
        if not (dead or (late and silent)) or kind in self._told_without_store:
            return
        try:
            if not self._is_news(kind, hearing, dead or silent):
                return
            report = hearing.report(dead or silent)
        except StoreLost as error:
            self._told_without_store |= {kind, "silent"}  # Every later call would look alike.
            if dead:
                report = hearing.report(dead, _ENDED)
            else:
                report = inquiry.report_store_loss(title(hearing.entry), watcher, (), str(error))
        _log.warning("commcheck guard: may be waiting: %s", report.message)

    def _is_news(self, kind: str, hearing: Hearing, absent: list[int]) -> bool:
        """Whether this rank is to log it. Raises StoreLost in place of True without the store.

        Where calls do not block, ranks watch different ones. So a warning covers all made so far,
        until the slowest rank moves on or another falls silent.
        """
        entry, run, rank = hearing.entry, self._exchange.run, self._watcher.rank
        counts = hearing.counts
        mute = [each for each in absent if each not in counts]
        if mute:
            cause = f"ranks{zlib.crc32(repr(sorted(mute)).encode())}"
        else:
            cause = f"call{min(counts[each] for each in absent)}"
        topic, latest = f"{entry.stream.base}/{kind}/{cause}", max(counts.values())
        if entry.number <= self._covered.get(topic, 0):
            return False
        self._covered[topic] = latest

        def claim(store: Connection) -> bool:
            key, own = f"guard/{run}/{topic}", b"%d by %d" % (latest, rank)
            last = store.peek(key)
            if last and entry.number <= int(last.split()[0]):
                return False
            return store.propose(key, own, last) == own

        return not run or self._watcher.link.run(claim)
