"""The life of one rank.

The measurements run on a thread, since a collective can block for ever. The main thread stays
free for signals, and writes the report however the run ends.
"""

import contextlib
import os
import signal
import sys

from commcheck._base import name_exception, start_thread
from commcheck._cli.bench import findings
from commcheck._cli.bench.findings import Abort, BenchFinding
from commcheck._cli.bench.launch.discovery import NO_LAUNCHER
from commcheck._cli.bench.launch.watchdog import Watchdog
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.measure.run import run
from commcheck._cli.bench.options import BenchOptions
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.report.recorder import Recorder

_SIGNALS = {
    signal.SIGINT: BenchFinding(findings.INTERRUPTED, "stopped by Ctrl-C"),
    signal.SIGTERM: BenchFinding(findings.TERMINATED, "stopped by SIGTERM"),
}


def run_rank(options: BenchOptions, placement: Placement) -> int:
    progress = RankProgress()

    def stop(number: int, _: object) -> None:
        progress.trouble = progress.trouble or _SIGNALS[signal.Signals(number)]

    def work() -> None:
        try:
            run(options, placement, progress, watchdog.stores, recorder)
            progress.done = True
        except BaseException as error:
            progress.trouble = progress.trouble or _describe(error, progress.activity)

    for number in _SIGNALS:
        signal.signal(number, stop)
    recorder = Recorder(options)
    watchdog = Watchdog(placement, progress, options.timeout)
    progress.thread = start_thread(work, name="measure").ident

    ending = watchdog.wait_for_ending()
    status = findings.exit_status(ending.findings)
    reporting = ending.reporter == placement.rank
    if reporting and recorder.started:
        status = recorder.finish(ending.findings)
    elif reporting or (ending.findings and status == 2 and placement.launcher != NO_LAUNCHER):
        for finding in ending.findings:
            sys.stderr.write(f"commcheck-bench: error: {finding.message}\n")
        recorder.give_up(ending.findings)
    status = watchdog.leave(ending, status)
    if progress.done and watchdog.stopped:
        return status
    # A thread that is stuck inside torch would hang or abort the interpreter's own exit.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _describe(error: BaseException, activity: str) -> BenchFinding:
    if isinstance(error, Abort):
        return error.finding
    if isinstance(error, BrokenPipeError):  # as under `| head`; torch raises its own types
        return BenchFinding(findings.TERMINATED, "stopped because the output was closed")
    return BenchFinding(findings.ERROR, f"{name_exception(error)} (in {activity})")
