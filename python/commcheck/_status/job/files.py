"""The stored format of rank records and verdicts. What is read back is checked, field by field."""

from __future__ import annotations

import contextlib
import json
import math
import os
import stat
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

from commcheck._base import Identity, clip, message
from commcheck._protocol import Answer, parse
from commcheck._status.diagnosis import RankStatus, unpack_wait
from commcheck._status.job.model import JobFinding, RankRecord, RecordedCall
from commcheck._status.job_id import Job, unpack_job

VERSION = 1
RANK_FORMAT, VERDICT_FORMAT = "commcheck-rank", "commcheck-verdict"

_LARGEST_FILE = 16 << 20
_NUMBER = int, float
_FIELDS: Mapping[type, Sequence[Any]] = {
    Identity: (str, int, str, _NUMBER, _NUMBER, _NUMBER, str),
    RecordedCall: (str, int, str, str, str, _NUMBER, str),
    JobFinding: (str, str, list, list, str, _NUMBER, list | None),
}
_ANSWER: Mapping[str, Any] = {
    "stack": "",
    "last": "",
    "counts": {},
    "elsewhere": False,
    "destroyed": False,
    "calls": [],
    "findings": [],
    "time": 0.0,
    "still": 0.0,
    "patience": 0.0,
}


class Unreadable(Exception):
    """Says what is wrong with a file."""


class RankFile(NamedTuple):
    job: Job
    record: RankRecord
    reports: str  # the folder under which the job writes its report


def record_of(rank: int, status: RankStatus) -> RankRecord:
    """From an answer to a question for the `record`. Raises Unreadable."""
    if not status.answer:
        return RankRecord(rank, status)
    answer = {**_ANSWER, **status.answer}
    try:
        _require(all(type(answer[name]) is type(usual) for name, usual in _ANSWER.items()))
        _require(all(type(n) is int for each in answer["counts"].values() for n in each.values()))
        _require(all(math.isfinite(answer[name]) for name in ("time", "still", "patience")))
        if answer.get("wait"):
            wait = unpack_wait(answer["wait"])
            _require(all(type(text) is str for text in (*wait.call[:2], wait.title, wait.site)))
            _require(type(wait.number) is int and math.isfinite(wait.seconds + wait.failed))
            _require(len(wait.needs) <= 1 << 20 and all(type(r) is int for r in wait.needs[:4096]))
            _require(all(type(rank) is int for rank in wait.posted))
        calls = [_typed(RecordedCall, each) for each in answer.pop("calls")]
        findings = [finding_from(each) for each in answer.pop("findings")]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise Unreadable("is damaged") from None
    status = status._replace(answer=cast(Answer, answer))
    return RankRecord(rank, status, answer["time"], calls, findings)


def write_rank(path: Path, file: RankFile) -> None:
    record, status = file.record, file.record.status
    answer = status.answer and {**status.answer, "calls": record.calls, "findings": record.findings}
    facts: dict[str, Any] = {"rank": record.rank, "who": status.who, "state": status.state}
    facts |= {"exit_reason": status.exit_reason, "answered": status.answered, "answer": answer}
    _write(path, RANK_FORMAT, file.job, {**facts, "reports": file.reports})


def read_rank(path: Path) -> RankFile:
    job, content = _read(path, RANK_FORMAT)
    match content:
        case {
            "rank": int(rank),
            "who": list(who),
            "state": str() | None as state,
            "exit_reason": str(exit_reason),
            "answered": bool(answered),
            "answer": dict(answer),
            "reports": str(reports),
        } if 0 <= rank < job.size:
            identity = _typed(Identity, who)
            status = RankStatus(identity, state, exit_reason, answered, cast(Answer, answer))
            return RankFile(job, record_of(rank, status), reports)
    raise Unreadable("is damaged")


def write_verdict(path: Path, job: Job, findings: Sequence[JobFinding]) -> None:
    _write(path, VERDICT_FORMAT, job, {"findings": [each._asdict() for each in findings]})


def read_verdict(path: Path) -> tuple[Job, list[JobFinding]]:
    job, content = _read(path, VERDICT_FORMAT)
    try:
        rows = [[each[name] for name in JobFinding._fields] for each in content["findings"]]
    except (LookupError, TypeError):
        raise Unreadable("is damaged") from None
    return job, [finding_from(row) for row in rows]


def replace_privately(path: Path, data: bytes) -> None:
    """Only the user can read it. Whenever the process dies, it has the old data or the new."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
        draft.replace(path)
    except OSError:
        remove(draft)
        raise


def read_bytes(path: Path) -> bytes:
    """Raises OSError for anything but a regular file, since a pipe would block."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            raise OSError(0, "not a regular file")
        return file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_FILE))


def is_record(path: Path) -> bool:
    """Whether it is a file of `write_rank` or `write_verdict`, in any version."""
    starts = tuple(b'{"format": "%s"' % kind.encode() for kind in (RANK_FORMAT, VERDICT_FORMAT))
    try:
        return not path.is_symlink() and read_bytes(path).startswith(starts)
    except OSError:
        return False


def remove(*paths: Path) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def _write(path: Path, kind: str, job: Job, content: Mapping[str, Any]) -> None:
    content = {"format": kind, "version": VERSION, "job": job, **content}
    replace_privately(path, json.dumps(content).encode() + b"\n")


def _read(path: Path, kind: str) -> tuple[Job, dict[str, Any]]:
    try:
        content = parse(read_bytes(path))
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
    if not isinstance(content, dict) or content.get("format") != kind:
        raise Unreadable("is cut off or damaged")
    if (version := content.get("version")) != VERSION:
        raise Unreadable(f"has version {version!r:.20}, and this commcheck reads {VERSION}")
    if (job := unpack_job(content.get("job"))) is None:
        raise Unreadable("is damaged")
    return job, content


def finding_from(fields: Any) -> JobFinding:
    finding: JobFinding = _typed(JobFinding, fields)
    headline, *lines = str(fields[1]).split("\n")
    call = finding.call
    if not all(type(rank) is int for rank in finding.ranks) or (
        call and [type(each) for each in call] != [str, int]
    ):
        raise Unreadable("is damaged")
    return finding._replace(
        message=message(headline, lines),
        hosts=[clip(str(host), 100) for host in finding.hosts],
        call=(call[0], call[1]) if call else None,
    )


def _typed(kind: type, fields: Any) -> Any:
    kinds = _FIELDS[kind]
    if not isinstance(fields, list | tuple) or len(fields) != len(kinds):
        raise Unreadable("is damaged")
    fields = [list(each) if isinstance(each, tuple) else each for each in fields]
    if not all(map(isinstance, fields, kinds)) or not all(
        abs(each) < 1e19 for each in fields if isinstance(each, _NUMBER)
    ):
        raise Unreadable("is damaged")
    return kind(*(clip(each, 400) if type(each) is str else each for each in fields))


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
