"""`commcheck status`: asks a running job whether it moves, and why not."""

import argparse
import json
import os
import signal
import sys
import time

from commcheck._cli import job_output
from commcheck._cli.command_line import escape_unencodable_output, explained, without_line_ends
from commcheck._cli.status import prometheus
from commcheck._cli.status.asking import NoSuchJob, ask_jobs
from commcheck._cli.status.job_store import parse_address
from commcheck._status import JobReport, job_model

_REFRESH = 2.0
_CLEAR = "\x1b[H\x1b[2J"
_GONE = "the job has ended; if it has failed, `commcheck report` explains how"
_WORST_FIRST = job_model.FAULTED, job_model.STALLED, job_model.UNKNOWN, job_model.MOVING


def main(argv: list[str]) -> int:
    options = _parser().parse_args(without_line_ends(argv))
    escape_unencodable_output()
    status, seen = job_output.NO_JOB, False
    try:
        while True:
            status = _show(options, seen)
            seen |= status != job_output.NO_JOB
            if not options.watch or (seen and status == job_output.NO_JOB):
                return status
            time.sleep(_REFRESH)
    except KeyboardInterrupt:
        return status if options.watch else 128 + signal.SIGINT
    except BrokenPipeError:  # as under `| head`
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _show(options: argparse.Namespace, seen: bool) -> int:
    """Once a job has been `seen`, its last answer stays on the screen when it ends."""
    reports: list[JobReport] = []
    try:
        reports = sorted(ask_jobs(options.address), key=lambda r: _WORST_FIRST.index(r.status))
    except NoSuchJob as error:
        complaint = f"commcheck status: {_GONE if seen and not options.address else error}"
    if options.watch and sys.stdout.isatty() and not options.json and (reports or not seen):
        print(_CLEAR, end="", flush=True)
    if not reports:
        print(complaint, file=sys.stderr)
    if options.json:
        print(json.dumps(job_output.as_json(next(iter(reports), None), reports[1:])), flush=True)
    elif options.prometheus:
        print(prometheus.render(reports), end="", flush=True)
    elif reports:
        print("\n\n".join(job_output.as_text(each, brief=True) for each in reports), flush=True)
    return int(reports[0].status != job_model.MOVING) if reports else job_output.NO_JOB


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="commcheck status",
        description="Ask a running job whether it moves, why not, and what each rank is doing. "
        "The job must be guarded, make checked calls or call commcheck.watch().",
        epilog="Exit status: 0 if it moves, 1 if it has stalled or faulted, 2 if there is no job.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "address",
        nargs="?",
        metavar="HOST:PORT",
        type=explained(parse_address),
        help="the job's store, MASTER_ADDR:MASTER_PORT (default: your jobs on this machine)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print one line of JSON")
    output.add_argument("--prometheus", action="store_true", help="print Prometheus' text format")
    parser.add_argument(
        "--watch", action="store_true", help="ask again every 2 s, until the job ends or Ctrl-C"
    )
    return parser
