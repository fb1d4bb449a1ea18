"""What the caller, the fork server, the supervisor and the ranks tell each other."""

from dataclasses import dataclass, field
from typing import Literal

from commcheck.testing._faults import Fault
from commcheck.testing._shipping import PackedValue

StoreKind = Literal["agent", "rank0", "file"]


@dataclass(frozen=True)
class Namespaces:
    """The network, mount and host-name namespaces of process `pid`, and how to be reached there."""

    pid: int
    address: str
    interface: str


@dataclass(frozen=True)
class RunRequest:
    function: PackedValue
    environments: list[dict[str, str]]  # one for each rank
    cwd: str
    sys_path: list[str]
    argv: list[str]
    backend: str
    gpus: list[int] | None
    timeout: float
    faults: tuple[Fault, ...]
    store: StoreKind
    init: bool
    group_timeout: float | None
    timings: dict[str, float]
    preload: tuple[str, ...]
    may_die: frozenset[int]
    abandon: frozenset[int]
    places: tuple[Namespaces, ...] | None
    store_place: Namespaces | None

    @property
    def world_size(self) -> int:
        return len(self.environments)


@dataclass(frozen=True)
class RankOutcome:
    """How the function ended on one rank."""

    kind: Literal["returned", "raised", "skipped", "xfailed"]
    time: float
    pickled: bytes = b""  # the result or the exception
    summary: str = ""
    traceback: str = ""
    imported: tuple[str, ...] = ()  # installed modules that loading the function needed


@dataclass
class RankProcess:
    pid: int
    outcome: RankOutcome | None = None
    exit_code: int | None = None  # negative for a signal
    stopped: bool = False
    stack: str = ""


@dataclass(frozen=True)
class RankOutput:
    rank: int
    stream: Literal["stdout", "stderr"]
    lines: list[bytes]


@dataclass(frozen=True)
class RunReport:
    ranks: list[RankProcess] = field(default_factory=list)
    hung_after: float | None = None


def has_failed(job: RunRequest, rank: int, state: RankProcess) -> bool:
    """Whether this rank keeps the run from returning results."""
    if state.outcome and state.outcome.kind != "returned":
        return True
    if state.exit_code is None or rank in job.may_die | job.abandon:
        return False
    return state.exit_code != 0 or state.outcome is None
