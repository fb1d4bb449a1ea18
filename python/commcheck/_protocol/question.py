"""What a rank's watcher is asked, and what it answers. Both travel as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

_SHAPES = {
    **dict.fromkeys(["group", "closed"], str),
    **dict.fromkeys(["keep", "discard", "profile"], int),
    **{"show": [str, str], "leaving": [int, str], "record": bool, "guard": dict},
}


class Pace(TypedDict):
    """A rank's latest steps, from which stragglers are found."""

    # A number, and microseconds: in all, waiting for other ranks, and of the rest, waiting for a
    # CPU and running on one.
    steps: Sequence[Sequence[int]]
    on_gpu: bool  # whether the first two times are the GPU's
    groups: Sequence[str]  # in which it often makes calls that have no root
    links: Sequence[str]  # the pairs of ranks in which it often sends or receives
    profile: tuple[int, dict[str, float]]  # of so many steps, the seconds a step by place
    causes: Sequence[tuple[int, str]]  # from rank 0: the stragglers, and where they spend the time


class Question(TypedDict, total=False):
    """Every question asks where the rank is. An empty one is for the answer left at its exit."""

    id: str  # names the key of the answer
    group: str  # the key of the group in whose call the asker waits
    closed: str  # the prefix of rounds that have been given up
    show: tuple[str, str]  # a report for this rank's log, and where it has been written already
    leaving: tuple[int, str]  # the store's host, which is about to end it, and its exit reason
    within: float  # the seconds for which that host will wait
    record: bool  # the answer is to have the fields of the rank's record; if false, no `calls`
    keep: int  # the rank at whose stall each record is to be saved, or -1 at a fault
    verdict: Sequence[Any]  # the `JobFinding` for which they are
    discard: int  # the rank whose stall is over
    profile: int  # asks for the pace, and to begin this round of profiling, or with 0 to end it
    guard: dict[str, Any]


class Answer(TypedDict, total=False):
    """Empty where a rank has not answered."""

    stack: str
    last: str  # the last call that it has finished
    counts: dict[str, dict[str, int]]  # the calls that it has made, by numbering and sequence
    wait: Sequence[Any] | None  # a packed `Wait`
    presence: Sequence[Any] | None  # a `Presence`, if that wait is in the asker's group
    elsewhere: bool  # whether it is in another group
    destroyed: bool  # whether its default group is gone
    neighbours: list[tuple[int, str | None]]  # the ranks of its machine that are not running
    guard: dict[str, Any]  # added through `hooks.on_question`
    pace: Pace  # added in the same way
    # Only for the rank's record:
    time: float  # Unix time
    calls: Sequence[Any]  # each a `RecordedCall`
    findings: Sequence[Any]  # each a `JobFinding`
    still: float  # the seconds since it made a call or moved to another line
    loading: bool  # whether it waits for a DataLoader
    may_wait: bool  # whether it does, or is in a plain call, for however short a time
    patience: float  # the seconds after which it warns of a stall


def is_well_formed(question: Mapping[str, Any]) -> bool:
    """Anybody who reaches the store can ask. Fields of a later release are let through."""
    # The id becomes part of a key, and a key that is too long ends the watcher's connection.
    name, within = question.get("id"), question.get("within")
    if not (isinstance(name, str) and name.isascii() and name.isalnum() and len(name) <= 64):
        return False
    if "leaving" in question and not (isinstance(within, int | float) and 0 <= within < 3600):
        return False
    shapes = {
        field: [type(each) for each in value] if isinstance(value, list) else type(value)
        for field, value in question.items()
    }
    return all(shapes.get(field, shape) == shape for field, shape in _SHAPES.items())
