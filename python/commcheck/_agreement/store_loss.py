"""The report of a rank that cannot reach the job's store."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from commcheck._agreement.process import DEAD, STOPPED
from commcheck._agreement.verdict import MISSING, Verdict
from commcheck._wording import message, table_of

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.watcher import Watcher


def store_lost(call: Call, reason: str) -> Verdict:
    # Before the ranks have met, the store's host may well have left because this rank was late.
    suspects = call.session.places if call.session.hosts else ()
    return report_store_loss(call.title, call.session.watcher, suspects, reason)


def report_store_loss(title: str, watcher: Watcher, ranks: Collection[int], reason: str) -> Verdict:
    lines = [f"  {reason}"]
    ailing = {
        rank: "killed or finished" if state == DEAD else "stopped"
        for rank, state in watcher.neighbours().items()
        if state in (DEAD, STOPPED)
    }
    if watcher.store_host is None:
        lines += table_of({rank: f"on this machine, {text}" for rank, text in ailing.items()}, 4)
        lines += ["  Its host (rank 0, or torchrun's first agent) has ended or cannot be reached."]
        lines += ["  If rank 0 merely finishes first, end the program with safe_barrier()."]
    left = [rank for rank in ranks if rank == watcher.store_host]
    return Verdict(MISSING, (), left, message(f"{title} cannot reach the job's store", lines))
