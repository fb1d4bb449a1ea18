"""The verdict where a failed job's user looks: once in the log, and in torchrun's "Root Cause"."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from commcheck._base import RUNNING, CommCheckError, Deadline, Future, timings
from commcheck._status import first_rank
from commcheck._status.job import files, findings
from commcheck._status.job.model import JobFinding
from commcheck._status.watcher import Watcher
from commcheck._store import StoreLost, elect, publish_once

_POINTER = " (the full report is printed once: search rank 0's output for this line)"
_CRASHED = re.compile(r"(exited|its process group) with \w")
_ABSENT = re.compile(r"not answering|exited|destroyed|never joined|no guard")

_watcher: Watcher | None = None
_previous_hook = None
_shown: dict[str, bool] = {}  # by headline: whether the log has, or will have, the full text
_error_file: Path | None = None  # the one that was written here


def start(watcher: Watcher) -> None:
    global _watcher, _previous_hook, _error_file
    _watcher = watcher
    _shown.clear()
    if (path := _error_file) is not None:  # the program has recovered
        _error_file = None
        Future(lambda: files.remove(path), deferred=True)
    if _previous_hook is None:
        _previous_hook, sys.excepthook = sys.excepthook, _print_exception


def note_shown(text: str) -> None:
    """Some rank has logged this verdict in full."""
    if len(_shown) > 64:
        _shown.clear()
    _shown[text.partition("\n")[0]] = True


def is_shown(text: str) -> bool:
    return _shown.get(text.partition("\n")[0], False)


def in_one_line(text: str) -> str:
    return text.partition("\n")[0] + _POINTER * ("\n" in text)


def before_exit(
    finding: JobFinding | None, guarded: bool, first_end: Callable[[], float], deadline: Deadline
) -> None:
    """While the store is in reach. The exception that ends the process may not be printed yet.

    `first_end` gives a time at which no rank on this machine had ended yet.
    """
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, CommCheckError):
        _is_shown_elsewhere(error)
        finding = finding or findings.finding_of(error)
    error = error if isinstance(error, Exception) else None
    if (path := os.environ.get("TORCHELASTIC_ERROR_FILE")) and (finding or (error and guarded)):
        future = Future(
            lambda: _write_error_file(Path(path), finding, error, first_end), deferred=True
        )
        future.wait(min(deadline.remaining, 2 * timings.sigterm_store))


def _write_error_file(
    path: Path, finding: JobFinding | None, error: Exception | None, first_end: Callable[[], float]
) -> None:
    """As `torch.distributed.elastic.multiprocessing.errors.record` does, whose file is kept."""
    global _error_file
    if path.exists():
        return
    text, when = "", time.time() - 1  # before the ranks that fail because of this one
    if error and not (finding and isinstance(error, CommCheckError)):
        text = "".join(traceback.format_exception(error))
    if finding:
        # A rank that has crashed has a file of its own, which says more.
        leads = not _CRASHED.search(finding.message) and _speaks_for_machine(finding)
        text = f"commcheck: {finding.message if leads else finding.headline}\n{text}"
        # torchrun's root cause is the failure in the earliest second. It times a killed rank's.
        when = min(finding.time or math.inf, first_end()) - 1 if leads else time.time()
    details = {"py_callstack": text, "timestamp": str(int(when))}
    content = {"message": {"message": text.strip(), "extraInfo": details}}
    with contextlib.suppress(OSError):
        files.replace_privately(path, json.dumps(content).encode())
        _error_file = path


def _speaks_for_machine(finding: JobFinding) -> bool:
    """torchrun prints every rank's file. The verdict goes into a culprit's, if one can write."""
    if (watcher := _watcher) is None:
        return True
    states = watcher.neighbours(finding.ranks)
    able = [rank for rank, state in states.items() if state == RUNNING]
    if able and watcher.rank not in able and not _ABSENT.search(finding.message):
        return False
    key = findings.key_of(watcher, f"error file/{watcher.who.machine}")
    with contextlib.suppress(StoreLost):
        return watcher.client.run(lambda store: elect(store, key), timings.sigterm_store)
    return True


def _is_shown_elsewhere(error: CommCheckError) -> bool:
    """The first rank to ask prints it in full. So does rank 0, if its log is another."""
    headline, watcher = str(error).partition("\n")[0], _watcher
    if headline not in _shown and watcher is not None:
        own, key = [watcher.rank, first_rank.error_output()], findings.key_of(watcher, headline)
        with contextlib.suppress(StoreLost):
            first = watcher.client.run(lambda s: publish_once(s, key, own), timings.sigterm_store)
            _shown[headline] = first not in (own, None) and (own[0] != 0 or first[1] == own[1])
    return is_shown(headline)


def _print_exception(
    kind: type[BaseException], error: BaseException, frames: TracebackType | None
) -> None:
    """Only the output is cut, so that a hook which reports errors elsewhere gets all of it."""
    hook = _previous_hook or sys.__excepthook__
    if not isinstance(error, CommCheckError) or not _is_shown_elsewhere(error):
        hook(kind, error, frames)
        return
    with contextlib.redirect_stderr(io.StringIO()) as output:
        hook(kind, error, frames)
    headline, *details = str(error).split("\n")
    # torch puts "[rank3]: " before each line.
    whole = re.escape(headline) + "".join(rf"\n.*{re.escape(line)}" for line in details)
    sys.stderr.write(re.sub(whole, lambda _: in_one_line(str(error)), output.getvalue()))
    sys.stderr.flush()
