"""Gets a report into rank 0's log too, since many jobs show no other rank's."""

import collections
import os

from commcheck._base import Deadline, clock, log, process, timings
from commcheck._protocol import Question
from commcheck._status import questions
from commcheck._status.watcher import Watcher

_shown: collections.deque[tuple[float, str]] = collections.deque(maxlen=16)


def warn(watcher: Watcher, text: str) -> None:
    """Logs `text` here, and on rank 0 unless both write to one place."""
    if watcher.rank == 0:
        show(text)
    else:
        forward(watcher, text, log.warn(text))


def forward(watcher: Watcher, text: str, on_stderr: bool) -> None:
    if watcher.rank != 0:
        question = Question(show=(text, error_output() if on_stderr else ""))
        deadline = Deadline(timings.forward_to_first_rank)
        future = watcher.client.start(
            lambda s: questions.ask(s, watcher.who, [0], question, deadline)
        )
        future.wait(deadline.remaining)


def show(text: str, written_to: str = "") -> None:
    """Several ranks may pass on one report."""
    now = clock.now()
    is_new = all(
        text != shown or now > at + timings.repeat_report_after for at, shown in _shown.copy()
    )
    _shown.append((now, text))
    if is_new and written_to != error_output():
        log.warn(text)


def error_output() -> str:
    """Equal for processes whose standard error is one file, pipe or terminal."""
    try:
        output = os.fstat(2)
        return f"{process.boot_id()} {output.st_dev} {output.st_ino}"
    except OSError:
        return f"{os.getpid()} has none"
