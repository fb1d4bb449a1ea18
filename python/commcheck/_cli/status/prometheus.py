"""Jobs in Prometheus' text format. All values are gauges."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from commcheck._status import JobReport, job_model

_HELP = {
    "jobs": "The jobs that were found.",
    "job_moving": "1 if the job moves, and 0 if it has stalled or faulted.",
    "job_ranks": "The job's number of ranks.",
    "job_findings": "The job's findings of each kind.",
    "rank_answering": "1 if the rank answers.",
    "rank_blamed": "1 if the job's root cause names the rank.",
    "rank_waiting_seconds": "How long the rank has waited in its present call.",
    "rank_lateness_ratio": "The share of the job's time for which the rank keeps others waiting.",
}

_Sample = tuple[str, Mapping[str, object], float]


def render(reports: Sequence[JobReport]) -> str:
    lines: dict[str, list[str]] = {name: [] for name in _HELP}
    samples: list[_Sample] = [("jobs", {}, len(reports))]
    for name, labels, value in samples + [each for report in reports for each in _samples(report)]:
        pairs = ",".join(f'{label}="{_escape(text)}"' for label, text in labels.items())
        lines[name].append(f"commcheck_{name}{f'{{{pairs}}}' if pairs else ''} {value:.9g}\n")
    return "".join(
        f"# HELP commcheck_{name} {_HELP[name]}\n# TYPE commcheck_{name} gauge\n{''.join(each)}"
        for name, each in lines.items()
        if each
    )


def _samples(report: JobReport) -> Iterator[_Sample]:
    job = {"job_id": report.job.id}  # Prometheus sets `job` itself
    moving = report.status == job_model.MOVING
    yield "job_moving", {**job, "program": report.job.program}, moving
    yield "job_ranks", job, report.job.size
    for kind, count in collections.Counter(each.kind for each in report.findings).items():
        yield "job_findings", {**job, "kind": kind}, count
    blamed = set(report.findings[0].ranks if report.findings and not moving else ())
    for record in report.ranks:
        labels, status = {**job, "rank": record.rank, "host": record.host}, record.status
        yield "rank_answering", labels, status.answered
        yield "rank_blamed", labels, record.rank in blamed
        if status.answered:
            yield "rank_waiting_seconds", labels, wait.seconds if (wait := status.wait) else 0.0
        if record.lateness:
            yield "rank_lateness_ratio", labels, record.lateness.share


def _escape(value: object) -> str:
    return str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
