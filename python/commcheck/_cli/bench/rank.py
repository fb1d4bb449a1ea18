"""The life of one rank.

The measurements run on a thread, since a collective can block for ever. The main thread stays
free for signals, and writes the report however the run ends.
"""

import contextlib
import os
import signal
import sys
import threading

from commcheck._base.text import name_exception
from commcheck._cli.bench import findings
from commcheck._cli.bench.findings import Abort, Finding
from commcheck._cli.bench.options import Options
from commcheck._cli.bench.placement import NO_LAUNCHER, Placement
from commcheck._cli.bench.pulse import Pulse
from commcheck._cli.bench.recorder import Recorder
from commcheck._cli.bench.run import run
from commcheck._cli.bench.watchdog import Watchdog

_SIGNALS = {
    signal.SIGINT: Finding(findings.INTERRUPTED, "stopped by Ctrl-C"),
    signal.SIGTERM: Finding(findings.TERMINATED, "stopped by SIGTERM"),
}


def run_rank(options: Options, place: Placement) -> int:
    pulse = Pulse()

    def stop(number: int, _: object) -> None:
        pulse.trouble = pulse.trouble or _SIGNALS[signal.Signals(number)]

    def work() -> None:
        try:
            run(options, place, pulse, watchdog, recorder)
            pulse.done = True
        except BaseException as error:
            pulse.trouble = pulse.trouble or _describe(error, pulse.activity)

    for number in _SIGNALS:
        signal.signal(number, stop)
    recorder = Recorder(options)
    watchdog = Watchdog(place, pulse, options.timeout)
    pulse.worker = threading.Thread(target=work, name="measure", daemon=True)
    pulse.worker.start()

    ending = watchdog.wait_for_ending()
    status = findings.exit_status(ending.findings)
    speaking = ending.speaker == place.rank
    if speaking and recorder.started:
        status = recorder.finish(ending.findings)
    elif speaking or (ending.findings and status == 2 and place.launcher != NO_LAUNCHER):
        for finding in ending.findings:
            sys.stderr.write(f"commcheck-bench: error: {finding.message}\n")
        recorder.give_up(ending.findings)
    status = watchdog.leave(ending, status)
    if pulse.done and watchdog.stopped:
        return status
    # A thread that is stuck inside torch would hang or abort the interpreter's own exit.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)


def _describe(error: BaseException, activity: str) -> Finding:
    if isinstance(error, Abort):
        return error.finding
    if isinstance(error, BrokenPipeError):  # as under `| head`; torch raises its own types
        return Finding(findings.TERMINATED, "stopped because the output was closed")
    return Finding(findings.ERROR, f"{name_exception(error)} (in {activity})")
