"""A job's report as text and as JSON, for `status` and `report` alike."""

import time
from collections.abc import Sequence
from typing import Any

from commcheck._base import clip, name_some, ranks_by_value, table, table_of
from commcheck._status import JobReport, RankRecord, job_model

NO_JOB = 2  # the exit status

_MOST_HEADLINES = 4
_WIDEST = 230


def as_text(report: JobReport, brief: bool) -> str:
    """If `brief`, it fits one screen whatever the number of ranks."""
    job = report.job
    started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job.started))
    hosts = name_some(record.host for record in report.ranks if record.host)
    facts = [job.program, f"{job.size} ranks on {hosts or 'unknown hosts'}", f"started {started}"]
    facts += [f"store {job.store}"] if brief and job.store else []
    lines = [f"job {job.id}: {report.status}", f"  {', '.join(filter(None, facts))}"]
    lines += _findings(report, brief)
    activities = _activities(report, 5 if brief else 12)
    lines += ["", "Ranks:", *(map(_shorten, activities) if brief else activities)]
    lateness = {r.rank: _lateness(r.lateness) for r in report.ranks if r.lateness}
    if lateness:
        lines += ["", "Share of the job's time for which each rank keeps others waiting:"]
        order = sorted(ranks_by_value(lateness).items(), key=lambda row: -_share(report, row[1][0]))
        lines += table([(ranks, text) for text, ranks in order], 3 if brief else 12)
    if not brief:
        stories = {r.rank: _last_calls(r) for r in report.ranks if r.calls}
        lines += ["", "Last calls, the latest first:", *table_of(stories, 6)] if stories else []
    if brief and report.gaps:
        lines += ["", *(f"Incomplete: {gap}" for gap in report.gaps)]
    return "\n".join(clip(line, 800) for line in lines)


def as_json(report: JobReport | None, others: Sequence[JobReport] = ()) -> dict[str, Any]:
    content: dict[str, Any] = {"format": "commcheck-job", "version": 1}
    if report is None:
        return content | {"status": "not found", "findings": []}
    content |= {
        "status": report.status,
        "findings": [each._asdict() for each in report.findings],
        "job": report.job._asdict(),
        "partial": bool(report.gaps),
        "gaps": report.gaps,
        "ranks": [_rank(record, report.activities[record.rank]) for record in report.ranks],
    }
    return content | ({"other_jobs": [as_json(each) for each in others]} if others else {})


def _findings(report: JobReport, brief: bool) -> list[str]:
    lines = []
    for index, finding in enumerate(report.findings[: _MOST_HEADLINES if brief else 20]):
        is_root = index == 0 and finding.severity in (job_model.FAULT, job_model.STALL)
        label = "Root cause" if is_root else finding.severity.capitalize()
        details = finding.message.split("\n")[1:]
        most = len(details) if not brief else 0 if index else 10
        lines += [""] if index == 0 or not brief else []
        label += "" if finding.kind == label.lower() else f" ({finding.kind})"
        lines += [f"{label}: {finding.headline}", *details[:most]]
        lines += ["  ..."] if most and details[most:] else []
    if more := len(report.findings[_MOST_HEADLINES if brief else 20 :]):
        lines += [f"and {more} more, which --json lists"]
    return lines


def _activities(report: JobReport, most: int) -> list[str]:
    """Those at fault come first, then the silent ones, then the largest groups."""
    blamed = set(report.findings[0].ranks if report.findings else ())

    def order(ranks: list[int]) -> tuple[bool, bool, int]:
        status = report.ranks[ranks[0]].status
        return blamed.isdisjoint(ranks), status.answered or not status.who, -len(ranks)

    rows = sorted(ranks_by_value(report.activities).items(), key=lambda row: order(row[1]))
    return table([(ranks, text) for text, ranks in rows], most)


def _shorten(line: str) -> str:
    """A stack begins in the program and ends where the rank is."""
    return line if len(line) <= _WIDEST else f"{line[: _WIDEST // 2]} ... {line[-_WIDEST // 2 :]}"


def _lateness(lateness: job_model.Lateness) -> str:
    return f"{lateness.share:.0%}" + (f", {lateness.cause}" if lateness.cause else "")


def _share(report: JobReport, rank: int) -> float:
    lateness = report.ranks[rank].lateness
    return lateness.share if lateness else 0.0


def _last_calls(record: RankRecord) -> str:
    return "\n".join(
        f"{call.title} at {call.site}" + ("" if call.state == job_model.MADE else f": {call.state}")
        for call in reversed(record.calls[-3:])
    )


def _rank(record: RankRecord, activity: str) -> dict[str, Any]:
    status, wait = record.status, record.status.wait
    return {
        "rank": record.rank,
        "host": record.host or None,
        "pid": status.who.pid if status.who else None,
        "answered": status.answered,
        "process": status.state,
        "exit_reason": status.exit_reason or None,
        "activity": activity.partition("\n")[0],
        "stack": record.stack or None,
        "stack_time": record.time if record.stack else None,
        "wait": wait and {"call": wait.title, "site": wait.site, "seconds": wait.seconds},
        "lateness": record.lateness and record.lateness._asdict(),
        "calls": [call._asdict() for call in record.calls],
    }
