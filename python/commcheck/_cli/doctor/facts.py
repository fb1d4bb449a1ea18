"""What a rank knows about itself, and what rank 0 knows about the job. All of it is plain JSON."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict, TypeVar

K = TypeVar("K")
Section = dict[str, Any]


class ProbeFault(TypedDict):
    """How a probe failed."""

    step: str
    kind: Literal["crash", "error", "hang", "no-time"]
    how: str
    output: list[str]


class Facts(TypedDict, total=False):
    """One process. A section lacks keys, or is absent, if its probe did not get that far."""

    id: str
    rank: int
    host: str
    commcheck: str  # its version
    network_id: str  # equal where a loopback address leads to the same place
    launch: Section  # launch.py
    settings: dict[str, str]  # NCCL_* and the like, also from nccl.conf
    master: Section  # rendezvous/master.py
    system: Section  # this and the next four: the probe of that name
    environment: Section
    network: Section
    build: Section
    gpu: Section
    resolve: Section  # of the host in NCCL_COMM_ID
    directories: dict[str, Section]
    imports: Section  # import_trials.py
    listeners: list[Section]  # rendezvous/links.py
    broken_links: list[Section]
    unshared: dict[str, str]  # for a directory, the id of the process whose file is not visible
    collectives: Section
    faults: dict[str, ProbeFault]
    silent: bool  # it arrived, but a later result of its did not
    garbled: bool  # a result of its changed on the way
    late: bool  # it arrived after rank 0 had counted the ranks


@dataclass
class JobFacts:
    members: list[Facts]
    merged: bool = True
    """False if the ranks could not reach each other: `members` then holds this process alone."""
    requested_backend: str = "auto"
    _by_id: dict[str, Facts] = field(init=False)

    def __post_init__(self) -> None:
        self._by_id = {member["id"]: member for member in self.members}
        self.multi_host = self._spans_hosts()
        has_gpus = all(member.get("gpu", {}).get("devices") for member in self.punctual)
        automatic = "nccl" if has_gpus else "gloo"
        self.backend = automatic if self.requested_backend == "auto" else self.requested_backend

    def member(self, member_id: str) -> Facts:
        return self._by_id[member_id]

    @property
    def punctual(self) -> list[Facts]:
        return [member for member in self.members if not member.get("late")]

    @property
    def alone(self) -> bool:
        return len(self.members) == 1 and self.members[0]["launch"]["size"] == 1

    def _spans_hosts(self) -> bool:
        if len({member["network_id"] for member in self.members}) > 1:
            return True
        # Two launchers on one machine each claim a node, so trust claims only if ranks are absent.
        launch = self.members[0]["launch"]
        return len(self.members) < launch["size"] and bool(launch["claims_many_hosts"])


def group_by(members: Iterable[Facts], key: Callable[[Facts], K]) -> dict[K, list[Facts]]:
    groups: dict[K, list[Facts]] = {}
    for member in members:
        groups.setdefault(key(member), []).append(member)
    return groups
