"""A job's folder under COMMCHECK_DIR. Each rank writes its own record there, and one the verdict.

All of it happens on one thread, which a hung file system may keep for good.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from commcheck._base import Deadline, Future, log, timings
from commcheck._protocol import Question
from commcheck._status import first_rank, polling
from commcheck._status.diagnosis import RankStatus
from commcheck._status.job import files, findings, retention, runtime
from commcheck._status.job.assessment import assess
from commcheck._status.job.files import RankFile
from commcheck._status.job.model import FAULT, STALL, JobFinding, RankRecord
from commcheck._status.watcher import Watcher
from commcheck._store import StoreLost, elect

VERDICT = "verdict.json"
DEFAULT = "commcheck-reports"
FOR_GOOD = -1  # in place of the rank that has seen a stall

default_folder = DEFAULT  # commcheck.testing moves it


def chosen_folder() -> str:
    return os.path.expanduser(os.environ.get("COMMCHECK_DIR", ""))


def records_of(statuses: Mapping[int, RankStatus]) -> dict[int, RankRecord]:
    records = {}
    for rank, status in statuses.items():
        try:
            records[rank] = files.record_of(rank, status)
        except files.Unreadable:
            records[rank] = RankRecord(rank, status._replace(answer={}, answered=False))
    return records


def with_live_records(
    asked: Mapping[int, RankRecord], live: Mapping[int, RankRecord]
) -> dict[int, RankRecord]:
    """A rank that has not answered may have left a record on this machine."""
    return {**asked, **{r: e for r, e in live.items() if r not in asked or not asked[r].time}}


class ReportWriter:
    def __init__(
        self, watcher: Watcher, live: runtime.LiveFiles, own: Callable[[], RankRecord]
    ) -> None:
        self.always = bool(chosen_folder())
        self.root = Path(chosen_folder() or default_folder)
        with contextlib.suppress(OSError):  # the working directory may be gone
            self.root = Path(os.path.abspath(self.root))
        self.reasons: set[int] = set()  # the ranks that want the records kept, or FOR_GOOD
        self.found: list[JobFinding] = []  # the verdict, as far as this rank knows it
        self._watcher = watcher
        self._live = live
        self._own = own
        self._written: set[Path] = set()
        self._found_root: bool | None = None  # whether it was there before this job
        self._told: set[object] = set()  # the findings that have been dealt with
        self._at_death: Mapping[int, RankStatus] | None = None
        self._failed = False
        self._is_to_prune = False
        self._due = threading.Event()
        self._asked = self._done = 0
        self._closed = False
        self._thread: Future[None] | None = None

    def wake(self) -> None:
        self._asked += 1
        self._due.set()
        if not self._closed and (self._thread is None or self._thread.wait(0)):
            self._thread = Future(self._run, deferred=True)

    def flush(self, deadline: Deadline) -> None:
        if (thread := self._thread) is not None:
            self.wake()
            asked = self._asked
            deadline.poll(lambda: self._done >= asked or thread.wait(0), 0.002)

    def close(self) -> None:
        self._closed = True
        self._due.set()

    def conclude(self, statuses: Mapping[int, RankStatus]) -> None:
        """For the rank that reports a SIGTERM, and has the others' last answers."""
        self._at_death = statuses
        self.wake()

    def note_root(self) -> None:
        """An empty folder that was there before is not this job's to remove."""
        self._found_root = self.root.exists()

    @property
    def _folder(self) -> Path:
        return self.root / self._watcher.job.id

    def _run(self) -> None:
        self._watcher.registered.wait(timings.store_request)
        pause = timings.record_interval
        while not self._closed:
            self._due.clear()
            asked = self._asked
            try:
                self._update()
                if self._is_to_prune:
                    self._is_to_prune = False
                    retention.prune(self.root)
            except Exception as error:
                self._complain(error)
            self._done = asked
            # A stall's records must show how long it has lasted, should the job be killed.
            if self._due.wait(pause if self.reasons or self.always else None):
                pause = timings.record_interval
            else:
                pause = min(2 * pause, timings.longest_save_pause)

    def _update(self) -> None:
        rank, grave = self._watcher.rank, findings.grave()
        news = [each for each in grave if (each.kind, each.call) not in self._told]
        self._told = {(each.kind, each.call) for each in grave}
        if any(each.severity != STALL for each in grave):
            self.reasons.add(FOR_GOOD)
        if any(each.severity == STALL for each in grave):
            self.reasons.add(rank)
        elif rank in self.reasons:
            self.reasons.discard(rank)
            if FOR_GOOD not in self.reasons:
                self._remove(self._folder / VERDICT)
                self.found = []
            self._ask(Question(discard=rank))
        # The others must hear of it even if this rank cannot write.
        statuses, self._at_death = self._at_death, None
        try:
            if self.reasons or self.always:
                self._save(self._own())
        finally:
            if any(each.severity == STALL or self._is_elected(each) for each in news[:2]):
                self._write_verdict(news)
                keep = FOR_GOOD if FOR_GOOD in self.reasons else rank
                statuses = self._ask(Question(record=True, keep=keep, verdict=news[0]))
        live = self.live_records() if self.reasons or statuses else {}
        if statuses:
            self._judge(with_live_records(records_of(statuses), live))
        if self.reasons:
            for record in live.values():
                if not (record.status.answered or record.status.exit_reason):
                    self._save(record)
        elif not self.always:
            self._remove(*self._written)

    def _judge(self, records: dict[int, RankRecord]) -> None:
        job, own = self._watcher.job, self._own()
        found = assess(job, {**records, own.rank: own}, bool(own.status.exit_reason)).findings
        if not any(each.severity in (FAULT, STALL) for each in found):
            return
        if own.status.exit_reason:
            self.reasons.add(FOR_GOOD)
            self._save(own)
        self._write_verdict(list(found))
        for record in records.values():  # A rank that has gone can no longer write its own.
            if record.status.exit_reason and record.time and record.rank != own.rank:
                self._save(record)

    def _is_elected(self, finding: JobFinding) -> bool:
        key = findings.key_of(self._watcher, f"verdict/{finding.kind}/{finding.call}")
        with contextlib.suppress(StoreLost):
            return self._watcher.client.run(lambda store: elect(store, key), timings.sigterm_store)
        return True

    def _ask(self, question: Question) -> dict[int, RankStatus]:
        watcher = self._watcher
        others = [rank for rank in range(watcher.world_size) if rank != watcher.rank]
        seconds = timings.answer + watcher.world_size * timings.answer_per_rank
        return polling.look_for(watcher, others, question, {}, seconds, met=False)

    def live_records(self) -> dict[int, RankRecord]:
        """Of the job's other ranks on this machine."""
        if (folder := self._live.folder) is None:
            return {}
        watcher = self._watcher
        found = (file for _, file in runtime.read_all(watcher.who, [folder]))
        records = (file.record for file in found if file.job.id == watcher.job.id)
        return {record.rank: record for record in records if record.rank != watcher.rank}

    def _save(self, record: RankRecord) -> None:
        file = RankFile(self._watcher.job, record, str(self.root))
        files.write_rank(self._prepare(f"rank-{record.rank}.json"), file)

    def _write_verdict(self, found: list[JobFinding]) -> None:
        self.found = found
        try:
            path = self._prepare(VERDICT)
            is_first = not path.exists()
            files.write_verdict(path, self._watcher.job, found)
        except OSError as error:
            self._complain(error)
            return
        if is_first:
            command = f"commcheck report {shlex.quote(str(self._folder))}"
            first_rank.warn(self._watcher, f"commcheck: the job's records are saved: {command}")

    def _prepare(self, name: str) -> Path:
        self.root.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._folder.mkdir(0o700)
            self._is_to_prune = not self.always  # a folder that the user has chosen is theirs
        self._written.add(path := self._folder / name)
        return path

    def _remove(self, *paths: Path) -> None:
        if paths := tuple(self._written.intersection(paths)):
            files.remove(*paths)
            self._written.difference_update(paths)
            with contextlib.suppress(OSError):
                self._folder.rmdir()
                if self._found_root is False:
                    self.root.rmdir()

    def _complain(self, error: Exception) -> None:
        log.logger.debug("commcheck: the records are not saved", exc_info=True)
        failed, self._failed = self._failed, True
        if not failed and isinstance(error, OSError):
            text = f"commcheck: the job's records cannot be saved in {self.root}: {error.strerror}"
            findings.log_once(self._watcher, "unsaved", text)
