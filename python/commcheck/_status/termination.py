"""SIGTERM: the rank says that this is why it ends, and one rank logs where each one was.

The signal's own effect follows within a few seconds. A program's own handler is left alone.
"""

import contextlib
import os
import time

from commcheck._base import Future, hooks, log, message, name_ranks, name_seconds, timings
from commcheck._native import host
from commcheck._status import absence_report, polling
from commcheck._status.diagnosis import RankStatus, diagnose
from commcheck._status.job import findings
from commcheck._status.job.assessment import ABORTED, TERMINATED
from commcheck._status.job.model import FAULT
from commcheck._status.job.recorder import RankRecorder
from commcheck._status.watcher import Watcher
from commcheck._store import StoreLost, elect


class SigtermListener:
    def __init__(self, watcher: Watcher, recorder: RankRecorder) -> None:
        self._watcher = watcher
        self._recorder = recorder
        self._reader, self._writer = os.pipe()
        with contextlib.suppress(RuntimeError):  # without a thread, the signal acts at once
            self._listening = Future(self._listen)
            host.delay_death(self._writer)

    def close(self) -> None:
        if host.is_terminated():
            self._listening.wait(host.LONGEST_DELAY)
        host.delay_death(-1)
        os.write(self._writer, b".")  # a forked child may keep the pipe open
        os.close(self._writer)

    def _listen(self) -> None:
        with open(self._reader, "rb", buffering=0) as pipe:
            while pipe.read(1) == b"!":
                try:
                    self._before_death()
                finally:
                    host.let_die()

    def _before_death(self) -> None:
        watcher = self._watcher
        if terminated := host.is_terminated():
            with contextlib.suppress(StoreLost):
                watcher.client.run(
                    lambda s: watcher.register_exit(s, TERMINATED), timings.sigterm_store
                )
        explained = [hook() for hook in hooks.before_death]
        self._recorder.end(TERMINATED if terminated else ABORTED, timings.save_at_death)
        verdict = self._recorder.verdict
        faults = [each for each in [verdict, *findings.grave()] if each and each.severity == FAULT]
        # A launcher ends a failed job at once. One that has run on is being cancelled.
        ran_on = faults and time.time() - max(each.time for each in faults) > timings.sigterm_after
        if terminated and faults and not ran_on and not any(explained):
            log.write(f"commcheck: rank {watcher.rank} {TERMINATED} after: {faults[0].headline}")
        elif terminated and (ran_on or not any(explained)):
            if watcher.rank != 0:
                time.sleep(timings.sigterm_head_start)
            if self._is_elected():
                time.sleep(timings.sigterm_head_start / 2)
                ranks, seconds = range(watcher.world_size), timings.sigterm_store
                statuses = polling.look_for(watcher, ranks, {"record": True}, {}, seconds, False)
                log.write(f"commcheck: {self._report(statuses)}")
                self._recorder.conclude(statuses, timings.save_at_death)
            if watcher.rank == 0:
                time.sleep(timings.sigterm_head_start)  # until all have had the signal

    def _is_elected(self) -> bool:
        watcher = self._watcher
        key = f"terminated/{watcher.who.restart}"
        with contextlib.suppress(StoreLost):
            if watcher.client.run(lambda store: elect(store, key), timings.sigterm_store):
                return True
        return watcher.rank == 0

    def _report(self, statuses: dict[int, RankStatus]) -> str:
        watcher, ranks = self._watcher, range(self._watcher.world_size)
        terminated = [rank for rank in ranks if statuses[rank].exit_reason == TERMINATED]
        headline = f"{name_ranks([watcher.rank, *terminated])} {TERMINATED}"
        if not terminated:
            return headline

        # As they were when the signal came.
        before = {
            rank: each._replace(exit_reason="", state=None, answered=True)
            if rank in terminated
            else each
            for rank, each in statuses.items()
        }
        waited = {r: wait.seconds for r, each in before.items() if (wait := each.wait)}
        stalled = [rank for rank, seconds in waited.items() if seconds >= timings.sigterm_stall]
        diagnosis = diagnose(stalled, before, timings.sigterm_stall)
        if diagnosis.deadlock:
            headline += f" in a deadlock of {name_ranks(diagnosis.deadlock)}"
        elif diagnosis.victims:
            seconds = name_seconds(max(waited[rank] for rank in diagnosis.victims))
            awaited = {rank for each in diagnosis.victims.values() for rank in each}
            headline += f" after waiting {seconds} for {name_ranks(awaited - {*diagnosis.victims})}"
        order = sorted(ranks, key=lambda rank: rank in waited)
        descriptions = {rank: _describe(statuses[rank]) for rank in order}
        return message(headline, absence_report.table_of_ranks(descriptions, statuses))


def _describe(status: RankStatus) -> str:
    if status.exit_reason != TERMINATED:
        return absence_report.describe_rank(status) if status.who else "unknown"
    doing = f"waiting in {wait.title}" if (wait := status.wait) else "running"
    return f"was {doing}, in\n{status.answer['stack']}"
