"""How the ranks of a group meet for a round. Each route has its own kind of meeting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from commcheck._agreement.record import Record
from commcheck._agreement.verdict import Verdict, judge

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.session import Session
    from commcheck._agreement.store import Connection
    from commcheck._native.host import Rounds

# Duties that one rank of a host claims for all.
WARNING, REPORT = 0, 1


class Meeting:
    """A group of one rank, and the interface of the others. Ranks are global ranks."""

    uses_store = False
    number = 0  # of the round in the store that this rank has last begun
    host: Rounds | None = None  # shared with the ranks of `session.local`

    def __init__(self, session: Session) -> None:
        self.session = session

    def meet(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        """The payloads if all ranks agree, else the verdict that says why not."""
        return judge(
            {self.session.rank: Record(signature, payload, call.site)}, call.number, source
        )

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
        for member, rank in enumerate(self.session.local_ranks):
            alive = self.host.alive(member)
            farewell = self.host.farewell(member).decode(errors="replace")
            if farewell or not alive:
                gone[rank] = farewell
        return gone

    def interrupt(self, closed: str) -> None:
        """The watcher has heard that the rounds of this name are closed."""

    def keep_report(self, store: Connection) -> None:
        """The store is about to go. If this rank has missed a call, it must still learn of it."""

    def warn(self, call: Call) -> None:
        """Logs who is missing, without holding up the call."""

    def leave(self, farewell: str) -> None:
        """Makes ranks that wait for this one, now or later, fail at once."""
        if self.host is not None:
            self.host.set_farewell(farewell.encode())
            self.host.close()
