"""The report of a rank that cannot reach the job's store."""

from collections.abc import Collection

from commcheck._base import DEAD, STOPPED, message, table_of
from commcheck._protocol import MISSING, Membership, Verdict
from commcheck._status.watcher import Watcher

_HINT = "  Its host (rank 0, or torchrun's first agent) has ended or cannot be reached."


def store_lost(
    title: str, watcher: Watcher, members: Membership, host: int | None, reason: str
) -> tuple[Verdict, Exception | None]:
    """A verdict that is the same on every rank, and as its cause what this rank has seen.

    `host` is the member that hosts the store. It is unknown before the bootstrap, when it may well
    have left because this rank was late.
    """
    seen = report_store_loss(title, watcher, (), reason)
    cause = ConnectionError(seen.message)
    if host is not None and host == watcher.store_host:
        return host_left(title, host, watcher.host_exit_reason), cause
    if host is not None and watcher.client.ended:
        return host_left(title, host, "was killed, or has ended without a word"), cause
    if list(watcher.neighbours(members.group_ranks).values()).count(DEAD) == members.size - 1:
        return seen, None  # no other rank is left to differ from
    text = message(f"{title} cannot reach the job's store", [_HINT])
    return Verdict(MISSING, (), (), text), cause


def host_left(title: str, host: int, exit_reason: str) -> Verdict:
    headline = f"{title} cannot reach the job's store, nor rank {host}, which hosts it"
    return Verdict(MISSING, (), [host], message(headline, table_of({host: exit_reason})))


def report_store_loss(title: str, watcher: Watcher, ranks: Collection[int], reason: str) -> Verdict:
    """All that this rank knows."""
    lines = [f"  {reason}"]
    down = {
        rank: "killed or finished" if state == DEAD else "stopped"
        for rank, state in watcher.neighbours().items()
        if state in (DEAD, STOPPED)
    }
    if watcher.store_host is None:
        lines += table_of({rank: f"on this machine, {text}" for rank, text in down.items()}, 4)
        lines += [_HINT]
    left = [rank for rank in ranks if rank == watcher.store_host]
    return Verdict(MISSING, (), left, message(f"{title} cannot reach the job's store", lines))
