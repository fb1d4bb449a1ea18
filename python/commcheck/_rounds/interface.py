"""How the ranks of a group meet for a round. Each route has its own kind of meeting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from commcheck._protocol.record import Record
from commcheck._protocol.verdict import Verdict, judge

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator
    from commcheck._native.host import SegmentRounds
    from commcheck._store.client import Connection

# Duties that one rank of a host claims for all.
WARNING, REPORT = 0, 1


class Rounds:
    """A group of one rank, and the interface of the others. Ranks are global ranks."""

    uses_store = False
    number = 0  # of the round in the store that this rank has last begun
    host: SegmentRounds | None = None  # shared with the ranks of `session.local`

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm

    def meet(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        """The payloads if all ranks agree, else the verdict that says why not."""
        return judge({self.comm.rank: Record(signature, payload, call.site)}, call.number, source)

    def abandon(self, call: Call) -> Verdict:
        """Gives up on a transfer, and so on the round that would have followed it."""
        raise NotImplementedError

    def closed(self) -> bool:
        """Whether somebody has given up. Like `gone`, this never blocks."""
        return self.host is not None and self.host.closed()

    def gone(self) -> dict[int, str]:
        """The ranks known never to come, with their farewells."""
        if self.host is None:
            return {}
        gone = {}
        for member, rank in enumerate(self.comm.local_ranks):
            alive = self.host.alive(member)
            exit_reason = self.host.exit_reason(member).decode(errors="replace")
            if exit_reason or not alive:
                gone[rank] = exit_reason
        return gone

    def interrupt(self, closed: str) -> None:
        """The watcher has heard that the rounds of this name are closed."""

    def keep_report(self, store: Connection) -> None:
        """The store is about to go. If this rank has missed a call, it must still learn of it."""

    def warn(self, call: Call) -> None:
        """Logs who is missing, without holding up the call."""

    def leave(self, exit_reason: str) -> None:
        """Makes ranks that wait for this one, now or later, fail at once."""
        if self.host is not None:
            self.host.set_exit_reason(exit_reason.encode())
            self.host.close()
