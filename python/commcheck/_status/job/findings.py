"""What this rank has found. It goes into the rank's record, and so into `status` and `report`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import time
from collections.abc import Iterable

from commcheck._base import Deadline, Future, log, message, timings
from commcheck._status import first_rank
from commcheck._status.job.model import JobFinding
from commcheck._status.watcher import Watcher
from commcheck._store import StoreLost, elect

_MOST_WARNINGS = 64

_watcher: Watcher | None = None
_warnings: dict[str, JobFinding] = {}  # by topic
_logging: list[Future[None]] = []


def warn(
    kind: str, text: str, ranks: Iterable[int] = (), topic: str | None = None, wait: bool = False
) -> None:
    """Logs a warning once in the job, and makes it a finding of `status` and `report`.

    `ranks` are those at fault. Any ranks may call it, from any thread and as often as they like:
    the first text of a `kind` and `topic` is logged, and the latest is the finding. The topic is
    by default the text. It never raises, and waits for the store only if told to `wait`.
    """
    key = f"{kind}/{text if topic is None else topic}"
    is_new = key not in _warnings
    if is_new and len(_warnings) >= _MOST_WARNINGS:
        return
    headline, *lines = text.split("\n")
    finding = JobFinding(kind, message(headline, lines), sorted(set(ranks)), time=time.time())
    _warnings[key] = finding
    if is_new:
        watcher, line = _watcher, f"commcheck guard: warning: {finding.message}"
        future = Future(lambda: _log_once(watcher, key, line), deferred=True)
        if not future.has_thread:
            log.warn(line)
        _logging.append(future)
        if wait:
            flush()


def withdraw(kind: str, topic: str) -> None:
    """The warning is no longer true. If it comes back, it is not logged again."""
    _warnings.pop(f"{kind}/{topic}", None)


def noted() -> list[JobFinding]:
    return list(_warnings.copy().values())


def flush() -> None:
    deadline = Deadline(timings.store_request + timings.forward_to_first_rank)
    with contextlib.suppress(IndexError):
        while True:
            _logging.pop().wait(deadline.remaining)


def start(watcher: Watcher | None) -> None:
    """Begins a new job."""
    global _watcher
    _watcher = watcher
    _warnings.clear()
    _logging.clear()


def _log_once(watcher: Watcher | None, key: str, line: str) -> None:
    if watcher is None:
        log.warn(line)
        return
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()[:16]
    watcher.registered.wait(timings.store_request)
    with contextlib.suppress(StoreLost):
        if not watcher.client.run(lambda store: elect(store, f"job/{watcher.job.id}/{digest}")):
            return
    first_rank.warn(watcher, line)


os.register_at_fork(after_in_child=lambda: start(None))
