"""What can be wrong with a run, and the exit status that follows."""

import signal
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

USAGE = "usage"
INTERRUPTED = "interrupted"
TERMINATED = "terminated"
MISSING_RANK = "missing_rank"
STALLED = "stalled"
ERROR = "error"
WRONG_DATA = "wrong_data"
GATE = "gate"

_EXIT_STATUS = {USAGE: 2, INTERRUPTED: 128 + signal.SIGINT, TERMINATED: 128 + signal.SIGTERM}


@dataclass(frozen=True)
class BenchFinding:
    kind: str
    message: str
    ranks: Sequence[int] = ()
    hosts: Sequence[str] = ()

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS.get(self.kind, 1)


class Abort(Exception):
    """Ends the run on every rank, for a reason that needs no traceback."""

    def __init__(self, kind: str, message: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.finding = BenchFinding(kind, message, ranks)


def exit_status(findings: Iterable[BenchFinding]) -> int:
    """A fault that was found outranks an interruption."""
    return min((finding.exit_status for finding in findings), default=0)
