"""What `commcheck status` and `commcheck report` know of a job. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from commcheck._status.diagnosis import RankStatus
from commcheck._status.job_id import Job

# The state of a job. The last three have ended.
MOVING, STALLED, FAULTED = "moving", "stalled", "faulted"
HEALTHY, TERMINATED_JOB, UNKNOWN = "healthy", "terminated", "unknown"

# The state of a call. Of one that was MADE, nothing more is known.
MADE, WAITING, FINISHED, UNFINISHED = "made", "waiting", "finished", "unfinished"

# How grave a finding is. A RECOVERED fault was caught, and its group went on.
FAULT, STALL, RECOVERED, WARNING = "fault", "stall", "recovered", "warning"


class JobFinding(NamedTuple):
    kind: str
    message: str  # a headline, and perhaps more lines
    ranks: Sequence[int] = ()  # those at fault
    hosts: Sequence[str] = ()  # theirs
    severity: str = WARNING
    time: float = 0.0  # Unix time, on the host that found it
    call: tuple[str, int] | None = None  # the `sequence` and `number` of the call at fault

    @property
    def headline(self) -> str:
        return self.message.partition("\n")[0]


class RecordedCall(NamedTuple):
    sequence: str  # with `number`, equal on all ranks that make this call
    number: int
    name: str
    where: str  # " of group 1, ranks 0-3", or nothing
    site: str
    time: float  # when it was made: Unix time on its rank's host, whose clock may be off
    state: str = MADE

    @property
    def title(self) -> str:
        return f"{self.name} (call {self.number}{self.where})"


class Lateness(NamedTuple):
    """How much a rank keeps the others waiting."""

    share: float  # of the job's time, from 0 to 1
    seconds: float = 0.0  # a step
    cause: str = ""  # where the rank spends that time, if known


class RankRecord(NamedTuple):
    rank: int
    status: RankStatus = RankStatus()  # who it is, what it waits for, its stack, how it ended
    time: float = 0.0  # of the record, on the clock of `calls`; 0 if there is no record
    calls: Sequence[RecordedCall] = ()  # the oldest comes first
    findings: Sequence[JobFinding] = ()  # those that this rank has logged or raised
    lateness: Lateness | None = None

    @property
    def host(self) -> str:
        return self.status.who.host if self.status.who else ""

    @property
    def stack(self) -> str:
        """Empty if a rank that has fallen silent made calls after its stack was taken."""
        is_silent = not (self.status.answered or self.status.exit_reason)
        has_moved_on = self.calls and self.calls[-1].time > self.time
        return "" if is_silent and has_moved_on else self.status.answer.get("stack", "")


class JobReport(NamedTuple):
    job: Job
    status: str
    findings: Sequence[JobFinding]  # the root cause comes first
    ranks: Sequence[RankRecord]  # one for each rank, in order
    activities: Mapping[int, str]  # what each rank does or did last; ranks may share a text
    gaps: Sequence[str] = ()  # why the report is partial


def kind_of_stall(text: str) -> str:
    return "deadlock" if text.startswith(("deadlock", "likely deadlock")) else "stall"
