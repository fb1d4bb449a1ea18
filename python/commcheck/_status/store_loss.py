"""The report of a rank that cannot reach the job's store."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from commcheck._base.process import DEAD, STOPPED
from commcheck._base.text import message, table_of
from commcheck._protocol.verdict import MISSING, Verdict

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._status.watcher import Watcher

_HINT = "  Its host (rank 0, or torchrun's first agent) has ended or cannot be reached."


def store_lost(call: Call, reason: str) -> Verdict:
    """The same on every rank. What this rank has seen for itself becomes the error's cause."""
    comm, watcher = call.comm, call.comm.watcher
    # Unknown before the ranks have met, when it may well have left because this rank was late.
    host = comm.store_host
    seen = report_store_loss(call.title, watcher, (), reason)
    call.cause = ConnectionError(seen.message)
    if host is not None and host == watcher.store_host:
        return host_left(call, host, watcher.host_farewell)
    if host is not None and watcher.client.ended:
        return host_left(call, host, "was killed, or has ended without a word")
    if list(watcher.neighbours(comm.group_ranks).values()).count(DEAD) == comm.size - 1:
        call.cause = None
        return seen  # no other rank is left to differ from
    return Verdict(MISSING, (), (), message(f"{call.title} cannot reach the job's store", [_HINT]))


def host_left(call: Call, host: int, exit_reason: str) -> Verdict:
    headline = f"{call.title} cannot reach the job's store, nor rank {host}, which hosts it"
    return Verdict(MISSING, (), [host], message(headline, table_of({host: exit_reason})))


def report_store_loss(title: str, watcher: Watcher, ranks: Collection[int], reason: str) -> Verdict:
    """All that this rank knows."""
    lines = [f"  {reason}"]
    ailing = {
        rank: "killed or finished" if state == DEAD else "stopped"
        for rank, state in watcher.neighbours().items()
        if state in (DEAD, STOPPED)
    }
    if watcher.store_host is None:
        lines += table_of({rank: f"on this machine, {text}" for rank, text in ailing.items()}, 4)
        lines += [_HINT]
    left = [rank for rank in ranks if rank == watcher.store_host]
    return Verdict(MISSING, (), left, message(f"{title} cannot reach the job's store", lines))
