"""What a rank posts about itself while it runs."""

from dataclasses import dataclass

from commcheck._cli.bench.findings import BenchFinding

WORKING = "working"
IN_CALL = "in a call"
WAITING = "waiting"
DONE = "done"


@dataclass(frozen=True)
class Heartbeat:
    beat: int
    host: str
    step: int
    """Grows with each call, and is equal on ranks that are in the same one."""
    activity: str
    state: str
    where: str = ""
    trouble: BenchFinding | None = None
