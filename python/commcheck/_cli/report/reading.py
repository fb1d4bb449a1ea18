"""Finds jobs' files in a folder, however the hosts' were copied there, and their live records."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator
from pathlib import Path

from commcheck._base import DEAD, name_ranks, process
from commcheck._cli.report import flight_recorder
from commcheck._status import Job, JobFinding, JobReport, RankRecord, assessment, files, runtime
from commcheck._status import reports as saved

_RANK_FILE = re.compile(r"rank-\d+\.json")
_DEEPEST = 4


@dataclasses.dataclass
class JobFiles:
    job: Job
    records: dict[int, RankRecord] = dataclasses.field(default_factory=dict)
    verdict: list[JobFinding] = dataclasses.field(default_factory=list)
    folders: set[Path] = dataclasses.field(default_factory=set)
    problems: list[str] = dataclasses.field(default_factory=list)

    def add(self, record: RankRecord) -> None:
        """The newest copy stands. Of equal ones the first, which saw the process at the time."""
        known = self.records.get(record.rank)
        if known is None or _age(record) > _age(known):
            self.records[record.rank] = record

    def assess(self) -> JobReport:
        gaps = self.problems[:8]
        if missing := set(range(self.job.size)) - self.records.keys():
            gaps.append(f"there is no record of {name_ranks(missing)}")
        near = self.folders | {up for folder in self.folders for up in folder.parents[:2]}
        records = flight_recorder.with_dumps(self.records, sorted(near))
        return assessment.assess(self.job, records, True, self.verdict, gaps)


def read_jobs(top: Path) -> tuple[list[JobFiles], list[str]]:
    """The jobs, the latest first, and what is wrong with the files that cannot be read."""
    top = Path(os.path.abspath(top))
    jobs: dict[str, JobFiles] = {}
    problems: list[tuple[Path, str]] = []
    for path in _files_under(top):
        try:
            if path.name == saved.VERDICT:
                job, verdict = files.read_verdict(path)
                jobs.setdefault(job.id, JobFiles(job)).verdict += verdict
            else:
                job, record, _ = files.read_rank(path)
                jobs.setdefault(job.id, JobFiles(job)).add(record)
            jobs[job.id].folders.add(path.parent)
        except files.Unreadable as error:
            problems.append((path, f"{path.relative_to(top.parent)} {error}"))
    for _, file in runtime.read_all(process.identify(0.0)):
        has_gone = file.record.status.state == DEAD or file.record.status.exit_reason
        belongs_here = os.path.realpath(file.reports) == os.path.realpath(top)
        if file.job.id in jobs or (has_gone and belongs_here):
            found = jobs.setdefault(file.job.id, JobFiles(file.job))
            found.add(file.record)
            found.folders.add(top)
    for found in jobs.values():
        found.problems = [
            text
            for path, text in problems
            if path.parent in found.folders or path.parent.name == found.job.id
        ]
    return sorted(jobs.values(), key=lambda each: -each.job.started), [p[1] for p in problems]


def _age(record: RankRecord) -> tuple[bool, float, float]:
    return (
        bool(record.status.exit_reason),
        record.time,
        record.calls[-1].time if record.calls else 0,
    )


def _files_under(top: Path) -> Iterator[Path]:
    for folder, folders, names in os.walk(top):
        if len(Path(folder).parts) - len(top.parts) >= _DEEPEST:
            folders.clear()
        folders.sort()
        own = (name for name in names if name == saved.VERDICT or _RANK_FILE.fullmatch(name))
        yield from (Path(folder, name) for name in sorted(own))
