"""Asks where the absent ranks are, and whom they in turn wait for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING

from commcheck._base import clock
from commcheck._base.deadline import Deadline
from commcheck._base.process import DEAD, STOPPED
from commcheck._base.timings import timings
from commcheck._protocol.question import Question
from commcheck._protocol.verdict import Verdict
from commcheck._status.absence_report import Presence, Stall, least_wait, write_report
from commcheck._status.diagnosis import RankStatus, diagnose
from commcheck._status.questions import Registration, ask

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._status.watcher import Watcher

_MOST_FOLLOWED = 1024


def investigate(
    call: Call,
    roll: Mapping[int, str],
    gone: Mapping[int, str],
    patience: float = timings.answer,
    latecomers: Callable[[], Mapping[int, Presence]] = dict,
    closed: str = "",
) -> Verdict:
    """`roll` has the site of each counted rank, and `gone` the ranks that ended the wait early."""
    comm, asked = call.comm, clock.now()
    waited = asked - call.started
    suspects = [rank for rank in comm.ranks if rank in gone or rank not in roll]
    question, met = Question(group=comm.key, closed=closed), bool(comm.hosts)
    statuses = look_for(comm.watcher, suspects, question, gone, patience, met)
    here = dict(latecomers())
    for rank, status in statuses.items():
        if status.answered and (presence := status.answer["presence"]):
            here[rank] = Presence(*presence)
    here = {
        rank: presence
        for rank, presence in here.items()
        if rank in statuses and rank not in gone and statuses[rank].state not in (DEAD, STOPPED)
    }
    if patience:
        absent = gone.keys() or statuses.keys() - here.keys()
        statuses = follow_waits(
            comm.watcher, absent, statuses, waited, Deadline(patience, asked), met
        )
    return write_report(
        Stall(call.title, waited, roll, suspects, gone, here, call.number), statuses
    )


def follow_waits(
    watcher: Watcher,
    absent: Collection[int],
    statuses: Mapping[int, RankStatus],
    waited: float,
    deadline: Deadline,
    met: bool,
) -> dict[int, RankStatus]:
    """Adds the statuses that a diagnosis of `absent` needs, as far as they can be had in time."""
    known, least = dict(statuses), least_wait(waited)
    deadline = deadline.extended(timings.follow_waits)
    while (patience := min(deadline.remaining, timings.answer)) >= timings.least_answer:
        reached = set(absent).union(*diagnose(absent, known, least).victims.values())
        waits = [known[rank].wait for rank in reached if not known[rank].is_gone]
        needs = {wait.needs for wait in waits if wait and wait.seconds >= least}
        unknown = set().union(*needs) - known.keys()
        if not unknown or len(known) + len(unknown) > len(statuses) + _MOST_FOLLOWED:
            break
        known |= look_for(watcher, unknown, {}, {}, patience, met)
    return known


def look_for(
    watcher: Watcher,
    suspects: Collection[int],
    question: Question,
    gone: Mapping[int, str],
    patience: float,
    met: bool,
) -> dict[int, RankStatus]:
    """Once the ranks have `met` in this run, no status can be left over from an earlier one."""
    me = watcher.who
    heard: dict[int, tuple[Registration, bool]] = {}
    deadline = Deadline(patience)

    def note(rank: int, status: Registration, answered: bool) -> None:
        heard[rank] = status, answered

    if patience and suspects:
        watcher.client.start(lambda s: ask(s, me, suspects, question, deadline, note)).wait(
            patience
        )
    heard = heard.copy()
    seen_by_others = {
        rank: state
        for status, answered in heard.values()
        if answered
        for rank, state in status.answer["neighbours"]
    }

    statuses = {}
    for rank in suspects:
        status, answered = heard.get(rank, (None, False))
        if status and not answered and not met and status.who.predates(me):
            status = None
        who = status.who if status else watcher.neighbour(rank)
        state = (who and who.state(me)) or seen_by_others.get(rank)
        exit_reason = gone.get(rank) or (status.exit_reason if status else "")
        statuses[rank] = RankStatus(
            who,
            DEAD if rank in gone and not exit_reason else state,
            exit_reason,
            answered,
            status.answer if status and (answered or status.exit_reason) else {},
            joined=bool(who or met),
        )
    return statuses
