"""Where a group's rounds keep their keys."""

from commcheck._protocol import Verdict
from commcheck._rounds.interface import Waiter
from commcheck._status import Watcher


class GroupStore:
    """The job's store. A subgroup's can fail over to another: see `FailoverStore`."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher  # on the store that is in use
        self.attempt = ""  # the prefix of the group's keys in the job's store, once known
        self.host: int | None = None  # the rank that hosts the job's store, if it is a member

    @property
    def has_moved(self) -> bool:
        return False

    @property
    def prefix(self) -> str:
        """Of the group's keys in the store that is in use. Empty until it is known."""
        return self.attempt

    def must_move(self) -> bool:
        """Whether the job's store has ended, and the group can do without it."""
        return False

    def reach(self, waiter: Waiter) -> None:
        """Raises StoreLost, unless the job's store is still there or the group has its own."""
        self.watcher.resume()

    def remember(self, suffix: str, number: int, verdict: Verdict) -> None:
        """This rank has read the verdict of a round."""

    def move_early(self, in_use: bool) -> None:
        """The job's store has ended. `in_use` is whether the group's rounds go through a store."""

    def close(self, exit_reason: str) -> None:
        """The group is destroyed."""
