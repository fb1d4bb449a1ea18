"""Warnings of ranks that hold up a call. Many ranks may notice an absence, and one logs it."""

from __future__ import annotations

import contextlib
import zlib

from commcheck._base import DEAD, log, message, name_ranks, name_seconds, table_of
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.diagnose.call_snapshot import CallSnapshot
from commcheck._guard.model.journal import Kind, title
from commcheck._native.guard import Entry, State
from commcheck._protocol import MISSING, Verdict
from commcheck._status import (
    Diagnosis,
    describe_rank,
    findings,
    first_rank,
    table_of_ranks,
    write_deadlock,
)
from commcheck._store import Connection, StoreLost

_ENDED = "killed or finished: its process is gone, and the job's store is lost"
_MOST_REMEMBERED = 1024
_MOST_QUEUED = 2048  # a GPU takes no more launches behind a call that has not ended


class Absences:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._watcher = shared.watcher
        self._covered: dict[str, int] = {}  # by topic, the last call that needs no more warning
        self._told: set[object] = set()

    def warn_of_lateness(self, snapshot: CallSnapshot, final: bool) -> None:
        """The `final` warning comes just before the backend's time-out."""
        pending = snapshot.entry.state is State.PENDING
        absent = snapshot.holding_up() or (snapshot.missing if pending else [])
        if not (pending or final) and {*snapshot.diagnose().culprits} & {*snapshot.silent()}:
            return  # `warn_of_silence` names the end of that chain
        if absent and self._is_news("final" if final else "late", snapshot, absent):
            report = snapshot.report(absent)
            if final:
                report = snapshot.with_history(report)
            lead = "the backend is about to time out" if final else "still waiting"
            self._warn(lead, report, snapshot.entry)

    def warn_of_silence(self, snapshot: CallSnapshot, late: bool) -> None:
        """Where the call's end is unseen: names dead ranks, and once it is `late` all silent ones.

        It is no fault, because a rank may have made the call before it fell silent.
        """
        # Silence means nothing before the guards have met, or after the store's host has finished.
        if not self._shared.run or self._watcher.store_host is not None:
            return
        silent = snapshot.silent() if snapshot.entry.state is State.UNSEEN else []
        dead = [rank for rank in silent if snapshot.statuses[rank].state == DEAD]
        if self._shared.trouble:
            if dead and self._is_new_here("dead"):
                self._warn("may be waiting", snapshot.report(dead, _ENDED), snapshot.entry)
            return
        absent = dead or (silent if late else [])
        if absent and self._is_news("dead" if dead else "silent", snapshot, absent):
            self._warn("may be waiting", snapshot.report(absent), snapshot.entry)

    def warn_of_lost_store(self) -> None:
        """Without the store, each rank speaks for itself."""
        trouble = self._shared.trouble
        if trouble and self._watcher.store_host is None and self._is_new_here("store"):
            findings.note("unchecked", f"the job's store cannot be reached: {trouble}")
            log.warn(
                f"commcheck guard: rank {self._watcher.rank} cannot reach the job's store: "
                f"{trouble}. The job runs on, unchecked between hosts and with no stall reports."
            )

    def warn_of_deadlock(self, snapshot: CallSnapshot, diagnosis: Diagnosis) -> None:
        """Of one that is not certain."""
        sites = sorted({wait.site for wait in diagnosis.deadlock.values()})
        if self._is_first(f"deadlock/{zlib.crc32(ascii(sites).encode())}"):
            self._warn("warning", write_deadlock(diagnosis, snapshot.chain), snapshot.entry)

    def is_to_report_stall(self, entry: Entry) -> bool:
        """Once for each place, on one rank: the call may merely be a long one."""
        return self._is_new_here(entry.site.text) and self._is_first(f"{entry.key}/stall")

    def warn_of_stall(self, snapshot: CallSnapshot, seconds: float, polled: bool) -> None:
        """Of a call that is polled in vain, or that does not end although all have made it."""
        entry, statuses = snapshot.entry, snapshot.statuses
        made = {rank: each["site"] for rank, each in snapshot.records.get(entry.number, {}).items()}
        lines = table_of({rank: f"made it at {site}" for rank, site in made.items()}, 4)
        order = sorted(statuses, key=lambda rank: (rank in made, statuses[rank].answered))
        lines += table_of_ranks({rank: describe_rank(statuses[rank]) for rank in order}, statuses)
        if polled and entry.sequence.kind is Kind.MESSAGES:
            lines += [
                "  On Gloo, is_completed() of a send or receive is False until wait() is called."
            ]
        verb = f"is polled by rank {self._watcher.rank}, and " if polled else ""
        headline = f"{title(entry)} {verb}has not finished in {name_seconds(seconds)}"
        if behind := [rank for rank, each in snapshot.accounts.items() if each.get("gpu_behind")]:
            headline += f": the GPU of {name_ranks(behind)} has not reached it"
        self._warn("still waiting", Verdict(MISSING, (), behind, message(headline, lines)), entry)

    def _warn(self, lead: str, report: Verdict, entry: Entry) -> None:
        text = f"commcheck guard: {lead}: {report.message}"
        if self._shared.trouble:
            log.warn(text)
        else:
            first_rank.warn(self._watcher, text)
        findings.stall(report, entry.sequence.name, entry.number, lambda: self._is_over(entry))

    def _is_over(self, entry: Entry) -> bool:
        if entry.fault or entry.sequence.calls.fault:  # which says more
            return True
        if entry.state in (State.UNSEEN, State.IDLE):
            is_old = entry.sequence.count > entry.number + _MOST_QUEUED
            return is_old or (entry.state is State.UNSEEN and self._shared.is_agreed(entry))
        return entry.state is State.DONE

    def _is_new_here(self, topic: object) -> bool:
        is_new = topic not in self._told and len(self._told) < _MOST_REMEMBERED
        if is_new:
            self._told.add(topic)
        return is_new

    def _is_first(self, topic: str) -> bool:
        with contextlib.suppress(StoreLost):
            return self._is_new_here(topic) and self._shared.is_first(topic)
        return False

    def _is_news(self, kind: str, snapshot: CallSnapshot, absent: list[int]) -> bool:
        """Whether this rank is to log it.

        Where calls do not block, ranks watch different ones. So a warning covers all made so far,
        until the slowest rank moves on or another falls silent.
        """
        entry, counts = snapshot.entry, snapshot.counts
        if mute := [each for each in absent if each not in counts]:
            cause = f"ranks{zlib.crc32(repr(sorted(mute)).encode())}"
        else:
            cause = f"call{min(counts[each] for each in absent)}"
        topic, latest = f"{entry.sequence.base}/{kind}/{cause}", max(counts.values())
        if entry.number <= self._covered.get(topic, 0):
            return False
        if len(self._covered) > _MOST_REMEMBERED:
            self._covered.clear()
        self._covered[topic] = latest

        def claim(store: Connection, key: str) -> bool:
            last, own = store.peek(key), b"%d by %d" % (latest, self._watcher.rank)
            if last and entry.number <= int(last.split()[0]):
                return False
            return store.propose(key, own, last) == own

        with contextlib.suppress(StoreLost):
            return self._shared.request(topic, claim)
        return False
