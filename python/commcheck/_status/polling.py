"""Asks where the absent ranks are, and whom they in turn wait for."""

from collections.abc import Callable, Collection, Mapping
from typing import Protocol

from commcheck._base import DEAD, STOPPED, Deadline, Identity, timings
from commcheck._protocol import Membership, Question, Verdict
from commcheck._status.absence_report import Presence, Stall, least_wait, write_report
from commcheck._status.diagnosis import RankStatus, diagnose
from commcheck._status.job_id import Job
from commcheck._status.questions import Registration, ask
from commcheck._status.watcher import Watcher
from commcheck._store import StoreClient

_MOST_FOLLOWED = 1024


class WaitingCall(Protocol):
    """What a report says of the call that waits."""

    number: int
    started: float

    @property
    def title(self) -> str: ...


class Asker(Protocol):
    """A rank's watcher, or `commcheck status`."""

    client: StoreClient
    who: Identity
    job: Job

    def neighbour(self, rank: int) -> Identity | None: ...


def investigate(
    watcher: Watcher,
    members: Membership,
    call: WaitingCall,
    arrived: Mapping[int, str],
    gone: Mapping[int, str],
    seconds: float,
    latecomers: Callable[[], Mapping[int, Presence]] = dict,
    closed: str = "",
) -> Verdict:
    """The report of a call, for which the absent ranks get `seconds` to answer.

    `arrived` has the site of each counted rank, and `gone` the ranks that ended the wait early.
    """
    deadline = Deadline(seconds)
    waited = deadline.start - call.started
    suspects = [rank for rank in members.ranks if rank in gone or rank not in arrived]
    question, met = Question(group=members.key, closed=closed), bool(members.hosts)
    statuses = look_for(watcher, suspects, question, gone, seconds, met)
    here = dict(latecomers())
    for rank, status in statuses.items():
        if status.answered and (presence := status.answer["presence"]):
            here[rank] = Presence(*presence)
    here = {
        rank: presence
        for rank, presence in here.items()
        if rank in statuses and rank not in gone and statuses[rank].state not in (DEAD, STOPPED)
    }
    if seconds:
        absent = gone.keys() or statuses.keys() - here.keys()
        statuses = follow_waits(watcher, absent, statuses, waited, deadline, met)
    stall = Stall(call.title, waited, arrived, suspects, gone, here, call.number)
    return write_report(stall, statuses)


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
    while (seconds := min(deadline.remaining, timings.answer)) >= timings.least_answer:
        reached = set(absent).union(*diagnose(absent, known, least).victims.values())
        waits = [known[rank].wait for rank in reached if not known[rank].is_gone]
        needs = {wait.needs for wait in waits if wait and wait.seconds >= least}
        unknown = set().union(*needs) - known.keys()
        if not unknown or len(known) + len(unknown) > len(statuses) + _MOST_FOLLOWED:
            break
        known |= look_for(watcher, unknown, {}, {}, seconds, met)
    return known


def look_for(
    watcher: Asker,
    suspects: Collection[int],
    question: Question,
    gone: Mapping[int, str],
    seconds: float,
    met: bool,
) -> dict[int, RankStatus]:
    """Once the ranks have `met` in this run, no status can be left over from an earlier one."""
    me = watcher.who
    heard: dict[int, tuple[Registration, bool]] = {}
    deadline = Deadline(seconds)

    def note(rank: int, registration: Registration, answered: bool) -> None:
        heard[rank] = registration, answered

    if seconds and suspects:
        watcher.client.start(lambda s: ask(s, me, suspects, question, deadline, note)).wait(seconds)
    heard = heard.copy()
    seen_by_others = {
        rank: state
        for entry, answered in heard.values()
        if answered
        for rank, state in entry.answer["neighbours"]
    }

    statuses = {}
    for rank in suspects:
        entry, answered = heard.get(rank, (None, False))
        if entry and not answered and "record" in question:
            entry = entry if entry.job == watcher.job.id else None
        elif entry and not answered and not met and entry.who.predates(me):
            entry = None
        who = entry.who if entry else watcher.neighbour(rank)
        state = (who and who.state(me)) or seen_by_others.get(rank)
        exit_reason = gone.get(rank) or (entry.exit_reason if entry else "")
        statuses[rank] = RankStatus(
            who,
            DEAD if rank in gone and not exit_reason else state,
            exit_reason,
            answered,
            entry.answer if entry and (answered or entry.exit_reason) else {},
            joined=bool(who or met),
        )
    return statuses
