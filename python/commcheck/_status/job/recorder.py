"""Keeps this rank's record: in the watcher's answers, in its live files, and in the reports."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping

from commcheck import _torch
from commcheck._base import (
    RUNNING,
    Deadline,
    Future,
    at_exit,
    log,
    main_frame,
    process,
    settings,
    stacks,
    timings,
)
from commcheck._native import host
from commcheck._protocol import Answer, Question
from commcheck._status.diagnosis import Certainty, RankStatus, Wait
from commcheck._status.job import error_output, files, findings, loader_workers, runtime
from commcheck._status.job.assessment import CLEAN_EXITS, TERMINATED
from commcheck._status.job.call_log import read_calls
from commcheck._status.job.model import FAULT, STALL, JobFinding, RankRecord
from commcheck._status.job.progress import PLAIN, Standstill
from commcheck._status.job.reports import DEFAULT, FOR_GOOD, ReportWriter, chosen_folder
from commcheck._status.job_id import Job
from commcheck._status.watcher import Watcher

current: RankRecorder | None = None
replaces_guard = False  # it was asked for, but cannot run on this torch


class RankRecorder:
    def __init__(self, watcher: Watcher) -> None:
        global current
        self._superseded = current._live if current else None  # it stays after a failure
        current = self
        self.guarded = False
        self.ready = threading.Event()  # the record will outlive the process
        self._watcher = watcher
        self._progress = Standstill()
        self._live: runtime.LiveFiles = runtime.LiveFiles(watcher.rank)
        self._reports = ReportWriter(watcher, self._live, self._record)
        self._workers: list[str] = []
        self._plain_wait: Answer = {}
        self._exit_reason = ""
        self._ending = threading.Event()
        self._patience = timings.warn_after
        with contextlib.suppress(ValueError):  # the first call says so
            self._patience = min(settings.read().warn_after or timings.warn_after, 1e9)
        host.reset_call_log()
        findings.start(watcher, self._on_grave_finding)
        error_output.start(watcher)
        watcher.complete = self._complete
        self._thread = Future(self._run, deferred=True)

    def end(self, exit_reason: str, seconds: float) -> None:
        """Leaves the last record, or after a clean exit none. No file system can hold it up."""
        deadline = Deadline(seconds)
        self._exit_reason = self._exit_reason or exit_reason
        self._ending.set()
        if self._exit_reason in CLEAN_EXITS:
            self._reports.reasons &= {FOR_GOOD, self._watcher.rank}
        elif replaces_guard and self._exit_reason != TERMINATED:
            # Without a guard, this is the only sign of a plain call's failure.
            self._reports.reasons.add(FOR_GOOD)
            self._reports.wake()
        self._write_error_file(deadline)
        findings.flush(deadline)
        self._reports.flush(deadline)
        self._thread.wait(deadline.remaining)

    def conclude(self, statuses: Mapping[int, RankStatus], seconds: float) -> None:
        """After SIGTERM: saves the records if the ranks' last answers show a fault or a stall."""
        if self._may_save:
            deadline = Deadline(seconds)
            self._reports.conclude(statuses)
            self._reports.flush(deadline)
            self._write_error_file(deadline)

    def close(self) -> None:
        self._reports.close()
        loader_workers.follow(None)

    @property
    def verdict(self) -> JobFinding | None:
        """The fault, or else the stall, that stands. Another rank may have found it."""
        own = findings.grave()
        settled = {each.headline for each in own if each.severity not in (FAULT, STALL)}
        found = [each for each in [*own, *self._reports.found] if each.headline not in settled]
        return next((e for grade in (FAULT, STALL) for e in found if e.severity == grade), None)

    @property
    def _may_save(self) -> bool:
        return self.guarded or replaces_guard or self._reports.always

    def _on_grave_finding(self) -> None:
        if self._may_save:
            self._reports.wake()

    def _write_error_file(self, deadline: Deadline) -> None:
        error_output.before_exit(self.verdict, self.guarded, self._first_end, deadline)

    def _first_end(self) -> float:
        """A live record is written until its rank ends."""
        records = self._reports.live_records().values()
        return min([time.time(), *(each.time for each in records if each.status.is_gone)])

    def _complete(self, question: Question, answer: Answer) -> None:
        """The watcher calls it last."""
        if "keep" in question and self._may_save:
            self._reports.found = [files.finding_from(question["verdict"])]
            self._reports.reasons.add(question["keep"])
            self._reports.wake()
        if question.get("discard", FOR_GOOD) in self._reports.reasons - {FOR_GOOD}:
            self._reports.reasons.discard(question["discard"])
            self._reports.found = [each for each in self._reports.found if each.severity != STALL]
            self._reports.wake()
        loading = _torch.waits_for_loader(main_frame())
        if loading and self._workers:
            answer["stack"] = "\n".join([answer["stack"], *self._workers])
        if question and "record" not in question:
            return
        still = self._progress.look(self.guarded)
        answer["time"], answer["patience"] = time.time(), float(self._patience)
        answer["still"], answer["loading"] = still, loading
        answer["may_wait"] = loading
        answer["findings"] = findings.noted()
        if question.get("record", True) or not self._live.has_call_log:
            answer["calls"] = read_calls(host.call_log())
        if not self.guarded:
            # The backend's time-out ends a wait, which is still what explains the exit.
            if not self._exit_reason or " with " not in self._exit_reason:
                wait = self._progress.plain_wait(still)
                answer["may_wait"] |= wait is not None
                # A plain call is not counted, so only time tells it from the one before.
                wait = wait if still >= timings.record_interval / 2 else None
                self._plain_wait = {"wait": wait.pack()} if wait else {}
            packed = self._plain_wait.get("wait")
            answer["counts"][PLAIN] = {packed[1]: 1} if packed else {}
            answer["wait"] = answer["wait"] or packed

    def _record(self, with_calls: bool = True) -> RankRecord:
        watcher, exit_reason = self._watcher, self._exit_reason
        answer = watcher.describe(Question(record=with_calls))
        if exit_reason.startswith(CLEAN_EXITS):
            answer["stack"] = ""
        status = RankStatus(watcher.who, RUNNING, exit_reason, not exit_reason, answer)
        return files.record_of(watcher.rank, status)

    def _run(self) -> None:
        try:
            self._live.open()
        except OSError as error:
            log.logger.info("commcheck: this rank keeps no live record: %s", error)
        loader_workers.follow(self._live.stem)
        while not (self._watcher.registered.wait(0.02) or self._ending.is_set()):
            if self._watcher.client.lost:
                break
        self._tick()
        self.ready.set()
        if self._reports.always:
            self._reports.wake()
        Future(self._tidy, deferred=True)
        while not self._ending.wait(timings.record_interval):
            self._tick()
        if self._exit_reason in CLEAN_EXITS:
            self._live.remove()
        else:
            self._tick()

    def _tidy(self) -> None:
        if self._superseded:
            self._superseded.remove()
        if (stem := self._live.stem) and os.environ.get("LOCAL_RANK", "0") == "0":
            runtime.sweep(stem.parent, self._watcher.who)
        if not self._reports.always:
            self._reports.note_root()

    def _tick(self) -> None:
        try:
            if stem := self._live.stem:
                loading = _torch.waits_for_loader(main_frame())
                self._workers = loader_workers.read_stacks(stem) if loading else []
            if self._watcher.rank in self._reports.reasons and not findings.stalls():
                self._reports.wake()
            record = self._record(with_calls=False)
            self._live.write(files.RankFile(self._watcher.job, record, str(self._reports.root)))
        except Exception:  # a full file system, or a group that is being destroyed
            log.logger.debug("commcheck: the live record is not written", exc_info=True)


def record_start(
    job: Job, rank: int, waited: Callable[[], float | None], over: threading.Event
) -> None:
    """Keeps a live record until a slow init_process_group is `over`.

    `waited` gives the seconds in that call: negative before it, and None while no rank waits.
    """
    live, who = runtime.LiveFiles(rank), process.identify(0.0)
    at_exit(lambda: live.remove() if os.getpid() == who.pid else None)
    while not over.wait(timings.record_interval):
        if (seconds := waited()) is None:
            continue
        answer = Answer(stack=stacks.live_stack(), time=time.time(), counts={PLAIN: {}})
        if seconds >= 0 and (frame := main_frame()):
            call = "init_process_group", stacks.users_site(frame), seconds, Certainty.BLOCKED
            answer["wait"] = Wait(PLAIN, "start", 1, range(job.size), *call).pack()
            answer["counts"][PLAIN]["start"] = 1
            del frame
        record = files.record_of(rank, RankStatus(who, RUNNING, "", True, answer))
        with contextlib.suppress(OSError):
            if live.stem is None:
                live.open(with_calls=False)
            live.write(files.RankFile(job, record, os.path.abspath(chosen_folder() or DEFAULT)))
    live.remove()


def _after_fork() -> None:
    global current
    current = None
    host.reset_call_log()  # the file is the parent's


os.register_at_fork(after_in_child=_after_fork)
