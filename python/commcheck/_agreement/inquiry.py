"""Asks where the absent ranks are, and whom they in turn wait for."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from commcheck import _clock
from commcheck._agreement.absence_report import Presence, Stall, least_wait, write_report
from commcheck._agreement.diagnosis import RankStatus, diagnose
from commcheck._agreement.process import DEAD, STOPPED
from commcheck._agreement.questions import Registration, ask
from commcheck._agreement.verdict import Verdict

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.watcher import Watcher

PATIENCE = 1.0  # for the watchers' answers
REPORT_WAIT = 1.6  # for the rank that asks them
_CHAIN_TIME = 0.5  # to follow a chain of waits, beyond the patience
_LEAST_PATIENCE = 0.3  # with less, a rank on a busy machine would seem silent
_MOST_FOLLOWED = 1024


def investigate(
    call: Call,
    roll: Mapping[int, str],
    gone: Mapping[int, str],
    patience: float = PATIENCE,
    latecomers: Callable[[], Mapping[int, Presence]] = dict,
    closed: str = "",
) -> Verdict:
    """`roll` has the site of each counted rank, and `gone` the ranks that ended the wait early."""
    session, asked = call.session, _clock.now()
    waited = asked - call.started
    suspects = [rank for rank in session.ranks if rank in gone or rank not in roll]
    question, met = {"group": session.key, "closed": closed}, bool(session.hosts)
    statuses = look_for(session.watcher, suspects, question, gone, patience, met)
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
        statuses = follow_waits(session.watcher, absent, statuses, waited, asked + patience, met)
    return write_report(
        Stall(call.title, waited, roll, suspects, gone, here, call.number), statuses
    )


def follow_waits(
    watcher: Watcher,
    absent: Collection[int],
    statuses: Mapping[int, RankStatus],
    waited: float,
    until: float,
    met: bool,
) -> dict[int, RankStatus]:
    """Adds the statuses that a diagnosis of `absent` needs, as far as they can be had in time."""
    known, least = dict(statuses), least_wait(waited)
    while (patience := min(until + _CHAIN_TIME - _clock.now(), PATIENCE)) >= _LEAST_PATIENCE:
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
    question: dict[str, Any],
    gone: Mapping[int, str],
    patience: float,
    met: bool,
) -> dict[int, RankStatus]:
    """Once the ranks have `met` in this run, no status can be left over from an earlier one."""
    me = watcher.who
    heard: dict[int, tuple[Registration, bool]] = {}
    until = _clock.now() + patience

    def note(rank: int, status: Registration, answered: bool) -> None:
        heard[rank] = status, answered

    if patience and suspects:
        watcher.link.start(lambda s: ask(s, me, suspects, question, until, note)).wait(patience)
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
        farewell = gone.get(rank) or (status.farewell if status else "")
        statuses[rank] = RankStatus(
            who,
            DEAD if rank in gone and not farewell else state,
            farewell,
            answered,
            status.answer if status and (answered or status.farewell) else {},
            joined=bool(who or met),
        )
    return statuses
