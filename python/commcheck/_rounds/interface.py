"""The interface of every kind of rounds, and what they may ask of the call that waits."""

from collections.abc import Callable, Sequence
from typing import Protocol

from commcheck._native.host import SegmentRounds
from commcheck._protocol import MAX_PAYLOAD, Membership, Record, Verdict, judge
from commcheck._status import WaitingCall
from commcheck._store import Connection

# Duties that one rank of a host claims for all.
WARNING, REPORT = 0, 1


class Waiter(WaitingCall, Protocol):
    """The caller of a round. It owns the deadline, so rounds wait only through `wait`."""

    site: bytes
    moving: str  # its part in a running transfer
    failure: BaseException | None  # the exception that it is telling the other ranks of
    cause: Exception | None  # for rounds to set: what only this rank knows of the error

    @property
    def warning_number(self) -> int: ...
    @property
    def is_active(self) -> bool: ...
    @property
    def remaining(self) -> float: ...
    def wait(self, done: Callable[[float], bool]) -> bool: ...
    def note_all_present(self) -> None: ...
    def log_delay(self, report: Verdict) -> None: ...


class Rounds:
    """The rounds of a group of one rank, and the base of the others."""

    uses_store = False
    max_payload = MAX_PAYLOAD  # of one record
    number = 0  # of the round in the store that this rank has last begun
    host: SegmentRounds | None = None  # shared with the ranks of `members.local`
    native: object = None  # what native calls keep of the group
    posted: bytes | None = None  # the signature of a round that one of them leaves to `meet`

    def __init__(self, members: Membership) -> None:
        self.members = members

    def meet(
        self, waiter: Waiter, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        """The payloads if all ranks agree, else the verdict that says why not."""
        record = Record(signature, payload, waiter.site)
        return judge({self.members.rank: record}, waiter.number, source)

    def resumes(self, signature: bytes) -> bool:
        """Whether a native call has posted the record that `meet` is given."""
        if self.posted is None:
            return False
        if self.posted != signature:
            raise RuntimeError("a checked call was cut short in the middle of a round")
        self.posted = None
        return True

    def abandon(self, waiter: Waiter) -> Verdict:
        """Gives up on a transfer, and so on the round that would have followed it."""
        raise NotImplementedError

    def closed(self) -> bool:
        """Whether somebody has given up. Like `gone`, this never blocks."""
        return self.host is not None and self.host.closed()

    def gone(self) -> dict[int, str]:
        """The ranks known never to come, with their exit reasons."""
        if self.host is None:
            return {}
        gone = {}
        for member, rank in enumerate(self.members.local_ranks):
            alive = self.host.alive(member)
            exit_reason = self.host.exit_reason(member).decode(errors="replace")
            if exit_reason or not alive:
                gone[rank] = exit_reason
        return gone

    def interrupt(self, closed: str) -> None:
        """The watcher has heard that the rounds with this prefix are closed."""

    def keep_report(self, store: Connection) -> None:
        """The store is about to go. If this rank has missed a call, it must still learn of it."""

    def warn(self, waiter: Waiter) -> None:
        """Logs who is missing, without holding up the call."""

    def leave(self, exit_reason: str) -> None:
        """Makes ranks that wait for this one, now or later, fail at once."""
        if self.host is not None:
            self.host.set_exit_reason(exit_reason.encode())
            self.host.close()

    def close(self) -> None:
        """This rank makes no more rounds, and will no longer use the group's keys."""
