"""The guard's native part. csrc/guard/*.h and csrc/host/guard_*.h document each function."""

import enum
from collections import abc
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.distributed import Work

from .._guard.model.descriptions import Description
from .._guard.model.fault import GroupFault
from .._guard.model.journal import CallSequence
from .._guard.model.sites import Site
from .host import SegmentRounds

DIFFERS: int
CROSSED: int
HOST_COMPLETE: int
BYTES_PER_FRAME: int

def stack_key(
    depth: int, is_users: abc.Mapping[str, bool], outer_frame: Callable[[], FrameType | None], /
) -> bytes: ...
def merge(one: abc.Sequence[int], other: abc.Sequence[int], /) -> tuple[int, list[int]]: ...

class Ledger:
    def __init__(
        self, rounds: SegmentRounds, members: abc.Sequence[int], whole: bool, /
    ) -> None: ...
    @staticmethod
    def alone() -> Ledger: ...
    def post(self, hashes: abc.Sequence[int], /) -> int: ...
    def sum(self, key: int, /) -> list[int] | None: ...
    def posted(self, key: int, /) -> list[bool]: ...
    def agree(self, key: int, required_hash: int, /) -> None: ...
    def agreed(self, key: int, required_hash: int, /) -> bool: ...
    def wait_agreed(self, key: int, required_hash: int, seconds: float, /) -> bool: ...

class Signer:
    def __init__(
        self,
        is_users: abc.Mapping[str, bool],
        tensor: type,
        ignored: type,
        outer_frame: Callable[[], FrameType | None] | None = None,
    ) -> None: ...
    def sign(self, *facts: object) -> bytes | None: ...

class State(enum.Enum):
    PENDING = ...
    UNSEEN = ...
    IDLE = ...
    DONE = ...
    CUT_OFF = ...

class Numbering:
    base: int
    count: int
    ledger: Ledger | None
    def __init__(self, base: int, /) -> None: ...

class CallKind:
    def __init__(
        self,
        sequence: CallSequence,
        ranks: abc.Sequence[int],
        description: Description,
        site: Site,
        required_hash: int,
        optional_hash: int,
        balance: int,
        label: int,
        logged: bytes,
        /,
    ) -> None: ...

class Entry:
    sequence: CallSequence
    ranks: abc.Sequence[int]
    description: Description
    site: Site
    key: int
    hashes: tuple[int, ...]
    number: int
    started: float
    ended: float
    state: State
    previous: int
    held: bool
    launched: bool
    settled: bool
    timeout: float | None
    error: str | None
    fault: GroupFault | None
    def __init__(self, subject: CallKind, number: int, /) -> None: ...

class EntryRing:
    def __init__(self, capacity: int, /) -> None: ...
    def add(self, subject: CallKind, number: int, state: State, /) -> Entry: ...
    def forget(self, sequence: Numbering, /) -> None: ...
    def find(self, key: int, /) -> Entry | None: ...
    def latest(self, count: int, /) -> list[Entry]: ...
    def up_to(self, sequence: Numbering, number: int, count: int, /) -> list[Entry]: ...
    def refresh(self, entry: Entry, /) -> None: ...
    def fresh(self) -> list[Entry]: ...
    def take_fresh(self, but: abc.Sequence[Numbering], /) -> list[Entry]: ...

class StepClock:
    number: int
    thread: int
    collected: float
    def __init__(self, backward_pass: Callable[[], int], /) -> None: ...
    def note_call(self, place: int, arguments: int, /) -> None: ...
    def note_collection(self, phase: str, info: object, /) -> None: ...
    def begin_wait(self) -> None: ...
    def end_wait(self) -> None: ...
    def is_waiting(self) -> bool: ...
    def own_time(self) -> float: ...
    def latest(self) -> list[tuple[int, float, float, float, float]]: ...

class Followed:
    work: Work
    entry: Entry
    group: Callable[[], object]
    opaque: bool
    since: float
    then: Callable[[], None] | None
    future: Any
    abandoned: bool

class WorkTable:
    followed: dict[int, Followed]
    steps: StepClock
    def __init__(self, wait: Callable[..., object], slice: object, steps: StepClock, /) -> None: ...
    def follow(
        self, work: Work, entry: Entry, group: Callable[[], object], opaque: bool, /
    ) -> Followed: ...
    def finishes_at_once(self, work: Work, /) -> bool: ...

class Completion(enum.Enum):
    NOTHING = ...
    RETURN = ...
    WAIT = ...
    PROGRESS = ...

class Route:
    before_launch: Callable[[Entry], None] | None
    after_launch: Callable[[Entry, Work | None], None] | None
    def __init__(
        self,
        journal: EntryRing,
        works: WorkTable,
        subject: CallKind,
        group: Callable[[], object],
        completion: Completion,
        timeout: float | None,
        plain: bool,
        compare: Callable[[Entry, Callable[[], None]], None],
        react: Callable[[Entry, int], None],
        explain: Callable[[Entry, Exception], None],
        on_followed: Callable[[Work], None] | None,
        then: Callable[[Entry, Work | None, Followed | None], None] | None,
    ) -> None: ...
    def run(
        self,
        unbox: Callable[[Any], Work | None],
        launch: Callable[..., Any],
        /,
        *arguments: object,
    ) -> Any: ...
