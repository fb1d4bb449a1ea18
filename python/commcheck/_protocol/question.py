"""What a rank's watcher is asked, and what it answers. Both travel as JSON."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Question(TypedDict, total=False):
    """Every question asks where the rank is. An empty one is for the answer left at its exit."""

    id: str  # names the key of the answer
    group: str  # the key of the group in whose call the asker waits
    closed: str  # the prefix of rounds that have been given up
    show: tuple[str, str]  # a report for this rank's log, and where it has been written already
    leaving: tuple[int, str]  # the store's host, which is about to end it, and its exit reason
    within: float  # the seconds for which that host will wait
    record: bool  # the answer is for the rank's record, and so has its last fields too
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
    lateness: Sequence[Any]  # a `Lateness`, added in the same way
