"""What this rank has found. It goes into the rank's record, and so into `status` and `report`."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Iterable

from commcheck._base import CommCheckError, Deadline, Future, log, message, timings
from commcheck._native import host
from commcheck._protocol import Verdict
from commcheck._status import first_rank
from commcheck._status.job.model import FAULT, RECOVERED, STALL, JobFinding, kind_of_stall
from commcheck._status.watcher import Watcher
from commcheck._store import StoreLost, elect

_MOST_WARNINGS = 64
_MOST_FAULTS = 8  # the first few and the last

_watcher: Watcher | None = None
_warnings: dict[str, JobFinding] = {}  # by topic
_logged: set[str] = set()
_logging: list[Future[None]] = []
_faults: list[tuple[JobFinding, float]] = []  # each with the count of calls that it cannot outlast
_stalls: dict[str, tuple[JobFinding, Callable[[], bool]]] = {}  # by sequence
_on_grave: Callable[[], None] = lambda: None  # noqa: E731


def warn(
    kind: str,
    text: str,
    ranks: Iterable[int] = (),
    topic: str | None = None,
    wait: bool = False,
    logged: bool = False,
) -> None:
    """Logs a warning once in the job, and makes it a finding of `status` and `report`.

    `ranks` are those at fault. Any ranks may call it, from any thread and as often as they like:
    the first text of a `kind` and `topic` is logged, and the latest is the finding. The topic is
    by default the text. It never raises, and waits for the store only if told to `wait`.
    One that is `logged` already only becomes a finding.
    """
    key = f"{kind}/{text if topic is None else topic}"
    is_new = key not in _logged
    if is_new and len(_logged) >= _MOST_WARNINGS:
        return
    _logged.add(key)
    headline, *lines = text.split("\n")
    finding = JobFinding(kind, message(headline, lines), sorted(set(ranks)), time=time.time())
    _warnings[key] = finding
    if is_new and not logged:
        watcher, line = _watcher, f"commcheck guard: warning: {finding.message}"
        earlier = _logging[-1:]

        def log_in_turn() -> None:  # the first warning is often the cause of the next
            while earlier:
                earlier.pop().wait(timings.store_request)
            log_once(watcher, key, line)

        future = Future(log_in_turn, deferred=True)
        if not future.has_thread:
            log.warn(line)
        _logging.append(future)
        if wait:
            flush(Deadline(timings.store_request + timings.forward_to_first_rank))


def note(kind: str, text: str) -> None:
    """For a warning that the caller logs in a way of its own."""
    if len(_warnings) < _MOST_WARNINGS:
        _warnings[f"{kind}/{text}"] = JobFinding(kind, message(text, []), time=time.time())


def withdraw(kind: str, topic: str) -> None:
    """The warning is no longer true. If it comes back, it is not logged again."""
    _warnings.pop(f"{kind}/{topic}", None)


def fault(error: CommCheckError, sequence: str, number: int) -> None:
    """Notes the error of a call. If its group is usable, a later call shows that it was caught."""
    name = type(error).__name__.removesuffix("Error")
    kind = "rank_error" if name == "Rank" else re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower()
    kind = "deadlock" if kind_of_stall(text := str(error)) == "deadlock" else kind
    if all(each.headline != text.partition("\n")[0] for each, _ in _faults):
        call = sequence, number
        finding = JobFinding(kind, text, list(error.ranks), (), FAULT, time.time(), call)
        _faults.append((finding, host.logged_calls() if error.group_usable else math.inf))
        del _faults[_MOST_FAULTS // 2 : -_MOST_FAULTS // 2]
        _on_grave()


def finding_of(error: CommCheckError) -> JobFinding | None:
    return next((each for each, _ in _faults[:] if str(error).startswith(each.headline)), None)


def stall(report: Verdict, sequence: str, number: int, is_over: Callable[[], bool]) -> None:
    """Notes a stall that this rank has warned of. It is forgotten once it `is_over`."""
    kind, call = kind_of_stall(report.message), (sequence, number)
    finding = JobFinding(kind, report.message, list(report.ranks), (), STALL, time.time(), call)
    if sequence in _stalls or len(_stalls) < _MOST_FAULTS:
        _stalls[sequence] = finding, is_over
        _on_grave()


def stalls() -> list[JobFinding]:
    for sequence, (_, is_over) in _stalls.copy().items():
        if is_over():
            _stalls.pop(sequence, None)
    return [finding for finding, _ in _stalls.copy().values()]


def grave() -> list[JobFinding]:
    made = host.logged_calls()
    faults = [each._replace(severity=RECOVERED) if made > at else each for each, at in _faults[:]]
    return faults + stalls()


def noted() -> list[JobFinding]:
    return grave() + list(_warnings.copy().values())


def flush(deadline: Deadline) -> None:
    """Waits until the warnings are logged."""
    with contextlib.suppress(IndexError):
        while True:
            _logging.pop().wait(deadline.remaining)


def start(watcher: Watcher | None, on_grave: Callable[[], None] = lambda: None) -> None:
    """Begins a new job. `on_grave` is called at each fault and stall."""
    global _watcher, _on_grave
    _watcher, _on_grave = watcher, on_grave
    for each in (_warnings, _logged, _logging, _faults, _stalls):
        each.clear()


def key_of(watcher: Watcher, topic: str) -> str:
    """A key in the store that no other job or restart has used."""
    return f"job/{watcher.job.id}/{hashlib.sha256(ascii(topic).encode()).hexdigest()[:16]}"


def log_once(watcher: Watcher | None, topic: str, line: str) -> None:
    if watcher is None:
        log.warn(line)
        return
    watcher.registered.wait(timings.store_request)
    with contextlib.suppress(StoreLost):
        if not watcher.client.run(lambda store: elect(store, key_of(watcher, topic))):
            return
    first_rank.warn(watcher, line)


os.register_at_fork(after_in_child=lambda: start(None))
