"""Decides from every rank's heartbeat whether the run is over, and who is at fault. Pure."""

from collections import defaultdict
from dataclasses import dataclass

from commcheck._base import name_ranks, name_some
from commcheck._cli.bench import findings
from commcheck._cli.bench.findings import BenchFinding
from commcheck._cli.bench.heartbeat import DONE, IN_CALL, WAITING, WORKING, Heartbeat

REPORT_SECONDS = 120.0  # for the reporter to write its files and print
_ERRORS_SHOWN = 3


@dataclass(frozen=True)
class Ending:
    findings: list[BenchFinding]
    reporter: int
    """The rank that prints the verdict: the lowest that still answers."""
    readers: int
    """How many ranks will read this ending."""


class HeartbeatMonitor:
    def __init__(self, size: int, launcher: str, timeout: float, grace: float) -> None:
        self._size, self._launcher, self._timeout, self._grace = size, launcher, timeout, grace
        self._beats: dict[int, Heartbeat] = {}
        self._heard = dict.fromkeys(range(size), 0.0)
        self._progressed = 0.0
        self._troubled: float | None = None

    def observe(self, now: float, beats: dict[int, Heartbeat]) -> Ending | None:
        """Takes the latest heartbeats, `now` seconds after the first look."""
        for rank, beat in beats.items():
            before = self._beats.get(rank)
            if before is None or before.beat != beat.beat:
                self._heard[rank] = now
            if before is None or before.step != beat.step:
                self._progressed = now
        self._beats |= beats
        if sum(beat.state == DONE for beat in self._beats.values()) == self._size:
            return Ending([], 0, self._size)
        if any(beat.trouble for beat in self._beats.values()):
            return self._after_trouble(now)
        if now - min(self._progressed, *self._heard.values()) < self._timeout:
            return None
        silent = self._silent_since(now - self._grace)
        return self._ending(self._missing(silent, now) or [self._stall()], silent)

    def _after_trouble(self, now: float) -> Ending | None:
        """One rank's error is often the echo of another's death, so first see who still lives."""
        if self._troubled is None:
            self._troubled = now
        silent = self._silent_since(self._troubled)
        if silent and now - self._troubled < self._grace:
            return None
        troubles: dict[str, dict[int, BenchFinding]] = defaultdict(dict)
        for rank, beat in sorted(self._beats.items()):
            if beat.trouble:
                troubles[beat.trouble.kind][rank] = beat.trouble
        for kind in (findings.USAGE, findings.INTERRUPTED):
            if kind in troubles:
                return self._ending([next(iter(troubles[kind].values()))], silent)
        if silent:
            return self._ending(self._missing(silent, now), silent)
        if findings.TERMINATED in troubles:
            return self._ending([next(iter(troubles[findings.TERMINATED].values()))], silent)
        own = [
            trouble if trouble.ranks else self._blame(kind, [rank], f"failed: {trouble.message}")
            for kind, by_rank in troubles.items()
            for rank, trouble in by_rank.items()
        ]
        return self._ending(own[:_ERRORS_SHOWN], silent)

    def _silent_since(self, moment: float) -> list[int]:
        return [r for r, heard in self._heard.items() if heard <= moment or r not in self._beats]

    def _ending(self, found: list[BenchFinding], silent: list[int]) -> Ending:
        answering = sorted(set(self._beats) - set(silent))
        return Ending(found, answering[0] if answering else 0, len(answering))

    def _missing(self, silent: list[int], now: float) -> list[BenchFinding]:
        found = []
        if absent := [rank for rank in silent if rank not in self._beats]:
            message = (
                f"only {len(self._beats)} of {self._size} ranks joined (launcher: "
                f"{self._launcher}): {name_ranks(absent)} still missing after {now:.0f} s"
            )
            found.append(BenchFinding(findings.MISSING_RANK, message, absent))
        if lost := [rank for rank in silent if rank in self._beats]:
            last_seen = self._beats[lost[0]].activity
            what = f"stopped answering (dead, frozen or cut off); last seen in {last_seen}"
            found.append(self._blame(findings.MISSING_RANK, lost, what))
        return found

    def _stall(self) -> BenchFinding:
        by_state = defaultdict(list)
        for rank, beat in sorted(self._beats.items()):
            by_state[beat.state].append(rank)
        ranks = by_state[WORKING] or by_state[IN_CALL] or by_state[WAITING]
        if not by_state[WORKING]:
            earliest = min(self._beats[rank].step for rank in ranks)
            ranks = [rank for rank in ranks if self._beats[rank].step == earliest]
        beat = self._beats[ranks[0]]
        what = f"hung for {self._timeout:g} s in {beat.activity}, at {beat.where}"
        if len(ranks) == self._size > 1:
            message = (
                f"every rank is alive but {what}: the network or the backend is stuck, "
                "or the call needs a longer -T; `commcheck doctor` tests who can connect"
            )
            return BenchFinding(findings.STALLED, message)
        return self._blame(findings.STALLED, ranks, what)

    def _blame(self, kind: str, ranks: list[int], what: str) -> BenchFinding:
        hosts = list(dict.fromkeys(self._beats[rank].host for rank in ranks))
        message = f"{name_ranks(ranks)} on {name_some(hosts, 8)} {what}"
        return BenchFinding(kind, message, ranks, hosts)
