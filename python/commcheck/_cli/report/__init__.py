"""`commcheck report`: explains a job from the files that it has left."""

import argparse
import json
import os
import sys
from pathlib import Path

from commcheck._base import clip, name_some
from commcheck._cli import job_output
from commcheck._cli.command_line import escape_unencodable_output, path, without_line_ends
from commcheck._cli.output_file import replace_file
from commcheck._cli.report import page
from commcheck._cli.report.reading import read_jobs
from commcheck._status import JobReport, job_model, reports


def main(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(without_line_ends(argv))
    html = Path(options.html) if options.html else None
    if html and os.path.exists(html) and not html.is_file():
        parser.error(f"--html {html}: it is not a regular file")
    escape_unencodable_output()
    folder = Path(options.folder or reports.chosen_folder() or reports.DEFAULT)
    jobs, problems = read_jobs(folder)
    if not jobs:
        hint = (
            "A guarded job writes them at a fault or a stall, and any job if COMMCHECK_DIR is set."
        )
        lines = [f"commcheck report: there are no records in {folder}.", *(problems[:8] or [hint])]
        print("\n  ".join(clip(line, 800) for line in lines), file=sys.stderr)
        if options.json:
            print(json.dumps(job_output.as_json(None)))
        return job_output.NO_JOB
    report, earlier = jobs[0].assess(), [each.job.id for each in jobs[1:]]
    if options.json:
        text = json.dumps(job_output.as_json(report) | {"earlier_jobs": earlier})
    else:
        text = _as_text(report, earlier)
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`; the page and the exit status are still due
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
    if html:
        try:
            replace_file(html, page.render(report))
        except OSError as error:
            parser.error(f"--html {html}: {error.strerror}")
    return int(bool(report.findings))


def _as_text(report: JobReport, earlier: list[str]) -> str:
    if report.status == job_model.HEALTHY and report.findings:
        report = report._replace(status="finished, with findings")
    text = job_output.as_text(report, brief=False)
    if earlier:
        text += f"\n\nEarlier jobs and restarts, each in a folder of its name: {name_some(earlier)}"
    return text


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck report",
        description="Explain a job that has ended from its records, and from the dumps of torch's "
        "Flight Recorder that lie beside them.",
        epilog="Exit status: 0 if it was healthy, 1 if there are findings, 2 without records.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "folder",
        nargs="?",
        metavar="DIR",
        type=path,
        help="a job's folder, or a folder of jobs, of which the latest is taken "
        f"(default: COMMCHECK_DIR, or {reports.DEFAULT})",
    )
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.add_argument(
        "--html", metavar="FILE", type=path, help="also write a page that loads nothing else"
    )
    return parser
