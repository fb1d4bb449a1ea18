"""Prints the report, as text or JSON."""

import json
import os
import sys
from collections import Counter
from dataclasses import asdict

from commcheck._base import clip, name_ranks
from commcheck._cli.doctor.checks.hosts import versions
from commcheck._cli.doctor.facts import JobFacts, Section, group_by
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding, name_members, some
from commcheck._cli.numbers import count_of

FORMAT_VERSION = 1
_SEVERITIES = (FAILURE, WARNING, NOTE)
_EVIDENCE_LINES = 12
_LONGEST_LINE = 4000


def print_report(
    job: JobFacts, findings: list[DoctorFinding], seconds: float, as_json: bool
) -> None:
    findings = sorted(findings, key=lambda finding: _SEVERITIES.index(finding.severity))
    if as_json:
        text = json.dumps(_document(job, findings, seconds))
    else:
        text = "\n".join(clip(line, _LONGEST_LINE) for line in _lines(job, findings, seconds))
    # One write, so that the reports of ranks that share a terminal do not mingle.
    try:
        print(f"{text}\n", end="", flush=True)
    except BrokenPipeError:  # as under `| head`; the exit status still gives the verdict
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


def _document(job: JobFacts, findings: list[DoctorFinding], seconds: float) -> Section:
    hosts = [
        {
            "name": name,
            "ranks": [member["rank"] for member in members],
            "versions": versions(members[0]),
            "openssl_libraries": members[0].get("environment", {}).get("ssl_libraries", []),
        }
        for name, members in group_by(job.members, lambda member: member["host"]).items()
    ]
    return {
        "version": FORMAT_VERSION,
        "ok": all(finding.severity != FAILURE for finding in findings),
        "merged": job.merged,
        "world_size": job.members[0]["launch"]["size"],
        "backend": job.backend,
        "collectives": _collectives(job),
        "seconds": round(seconds, 2),
        "hosts": hosts,
        "findings": [asdict(finding) for finding in findings],
    }


def _lines(job: JobFacts, findings: list[DoctorFinding], seconds: float) -> list[str]:
    first = job.members[0]
    scope = "" if job.merged else " (own findings only: the ranks did not meet)"
    lines = [f"commcheck doctor: {name_members(job.members)}{scope}"]
    if known := [f"{name} {version}" for name, version in versions(first).items() if version]:
        lines.append(f"  {', '.join(known)}")
    if libraries := first.get("environment", {}).get("ssl_libraries"):
        lines.append(f"  OpenSSL is loaded from {', '.join(libraries)}")
    for finding in findings:
        lines += ["", f"{finding.severity.upper()} {finding.check}: {finding.message}"]
        places = [name_ranks(finding.ranks)] if finding.ranks else []
        places += [some(finding.hosts)] if finding.hosts else []
        lines.append(f"  where: {' on '.join(places)}")
        evidence = [line for item in finding.evidence for line in item.splitlines()]
        lines += [f"    {line}" for line in evidence[:_EVIDENCE_LINES]]
        if len(evidence) > _EVIDENCE_LINES:
            lines.append(f"    and {len(evidence) - _EVIDENCE_LINES} more lines (see --json)")
        lines.append(f"  fix: {finding.fix}")
    counts = Counter(finding.severity for finding in findings)
    totals = [count_of(counts[severity], severity) for severity in _SEVERITIES if counts[severity]]
    if not counts[FAILURE] and not counts[WARNING]:
        totals.insert(0, "No problem found")
    return [
        *lines,
        "",
        f"Rendezvous, broadcast, gather and all_reduce on {job.backend}: {_collectives(job)}",
        f"{', '.join(totals)} ({seconds:.1f} s)",
    ]


def _collectives(job: JobFacts) -> str:
    if not any("collectives" in member for member in job.members):
        return "skipped"
    passed = all(member.get("collectives", {}).get("passed") for member in job.punctual)
    return "passed" if passed else "failed"
