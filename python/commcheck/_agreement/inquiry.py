"""Finds out where the absent ranks are, and writes the report that all ranks raise or log."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from commcheck import _clock
from commcheck._agreement.process import DEAD, RUNNING, STOPPED, Identity
from commcheck._agreement.questions import Registration, ask
from commcheck._agreement.store_loss import report_store_loss as report_store_loss
from commcheck._agreement.verdict import MISSING, Verdict
from commcheck._wording import (
    group_ranks,
    message,
    name_ranks,
    name_seconds,
    name_some,
    table,
    table_of,
)

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.watcher import Watcher

PATIENCE = 1.0  # for the watchers' answers
REPORT_WAIT = 1.6  # for the rank that asks them
_MOST_SHOWN = 7


class Presence(NamedTuple):
    """A rank that is in the call, although the round has not counted it."""

    site: str
    waited: float
    moving: str  # its part in an unfinished transfer


class Sighting(NamedTuple):
    """All that is known of a rank that the round has not counted."""

    who: Identity | None = None
    state: str | None = None  # of its process
    farewell: str = ""
    answered: bool = False
    answer: Mapping[str, Any] = {}
    joined: bool = True  # whether it has made, or is known to be able to make, a checked call


def investigate(
    call: Call,
    roll: Mapping[int, str],
    gone: Mapping[int, str],
    patience: float = PATIENCE,
    latecomers: Callable[[], Mapping[int, Presence]] = dict,
    closed: str = "",
) -> Verdict:
    """`roll` has the site of each counted rank, and `gone` the ranks that ended the wait early."""
    waited = _clock.now() - call.started
    suspects = [rank for rank in call.session.ranks if rank in gone or rank not in roll]
    session, question = call.session, {"group": call.session.key, "closed": closed}
    sightings = look_for(session.watcher, suspects, question, gone, patience, bool(session.hosts))
    here = dict(latecomers())
    for rank, sighting in sightings.items():
        if sighting.answered and (there := sighting.answer["call"]) and there["here"]:
            here[rank] = Presence(there["site"], there["waited"], there["moving"])
    here = {
        rank: presence
        for rank, presence in here.items()
        if rank in sightings and rank not in gone and sightings[rank].state not in (DEAD, STOPPED)
    }
    return write_report(call.title, call.number, waited, roll, gone, sightings, here)


def write_report(
    title: str,
    number: int,
    waited: float,
    roll: Mapping[int, str],
    gone: Mapping[int, str],
    sightings: Mapping[int, Sighting],
    here: Mapping[int, Presence],
) -> Verdict:
    absent = [rank for rank in sightings if rank not in here]
    stalled = [rank for rank, presence in here.items() if presence.moving]
    # With everybody present by now, the one that has waited least came too late.
    least = min((presence.waited for presence in here.values()), default=0.0)
    last = [rank for rank, presence in here.items() if presence.waited <= least + 0.02]
    culprits = sorted(gone or absent or stalled or last)

    doing = {rank: f"waiting at {site}" for rank, site in roll.items() if rank not in sightings}
    for rank, (site, _, moving) in here.items():
        verb = moving or ("arrived just too late" if rank in culprits else "waiting")
        doing[rank] = f"{verb} at {site}"
    absent.sort(key=lambda rank: rank not in culprits)
    stories = {rank: _tell(sightings[rank], number) for rank in absent}
    if len(absent) <= _MOST_SHOWN:
        kinds = [[rank] for rank in absent]
    else:
        kinds = sorted(group_ranks(stories).values(), key=lambda ranks: ranks[0] not in culprits)
    rows = [(ranks, _locate([sightings[r] for r in ranks]) + stories[ranks[0]]) for ranks in kinds]

    whom = name_ranks(culprits) if culprits else "the other ranks"
    what = f"a transfer on {whom}" if culprits and culprits == sorted(stalled) else whom
    lines = table_of(doing, 5) + table(rows, _MOST_SHOWN)
    headline = f"{title} waited {name_seconds(waited)} for {what}"
    return Verdict(MISSING, (), culprits, message(headline, lines))


def look_for(
    watcher: Watcher,
    suspects: list[int],
    question: dict[str, Any],
    gone: Mapping[int, str],
    patience: float,
    met: bool,
) -> dict[int, Sighting]:
    """Once the ranks have `met` in this run, no status can be left over from an earlier one."""
    me = watcher.who
    heard: dict[int, tuple[Registration, bool]] = {}
    until = _clock.now() + patience

    def note(rank: int, status: Registration, answered: bool) -> None:
        heard[rank] = status, answered

    job = watcher.link.start(lambda store: ask(store, me, suspects, question, until, note))
    job.wait(patience)
    heard = heard.copy()
    seen_by_others = {
        rank: state
        for status, answered in heard.values()
        if answered
        for rank, state in status.answer["neighbours"]
    }

    sightings = {}
    for rank in suspects:
        status, answered = heard.get(rank, (None, False))
        if status and not answered and not met and status.who.predates(me):
            status = None
        who = status.who if status else watcher.neighbour(rank)
        state = (who and who.state(me)) or seen_by_others.get(rank)
        farewell = gone.get(rank) or (status.farewell if status else "")
        sightings[rank] = Sighting(
            who,
            DEAD if rank in gone and not farewell else state,
            farewell,
            answered,
            status.answer if status and (answered or status.farewell) else {},
            joined=bool(who or met),
        )
    return sightings


def _locate(sightings: list[Sighting]) -> str:
    known = [sighting.who for sighting in sightings if sighting.who]
    if not known:
        return ""
    pids = "pid" if len(known) == 1 else "pids"
    return f"{name_some(who.host for who in known)}, {pids} {name_some(who.pid for who in known)}, "


def _tell(sighting: Sighting, number: int) -> str:
    answer = sighting.answer
    if answer:
        last = f"; last finished {answer['last']}" if answer["last"] else "; no finished call yet"
    else:
        last = f"; last seen in call {number - 1} or later" if number > 1 else ""

    if sighting.farewell:
        return sighting.farewell + last
    if sighting.state == DEAD:
        return f"killed: its process is gone (a signal, a crash or the out-of-memory killer){last}"
    if sighting.state == STOPPED:
        return f"alive but not answering: its process is stopped{last}"
    if not sighting.joined:
        hint = "call commcheck.watch() early to see where it is"
        return f"never joined: it has made no checked call\n{hint}"
    if not sighting.answered:
        if sighting.state == RUNNING:
            return f"alive but not answering: it holds the GIL, or cannot reach the store{last}"
        return f"not answering: killed, stopped, holding the GIL or cut off from the store{last}"
    if other := answer["call"]:
        state = f"alive, waiting in {other['title']} on another group, of {other['ranks']}"
    else:
        state = "alive, but has destroyed its process group" if answer["destroyed"] else "alive"
    return f"{state}{last}; now in\n{answer['stack']}"
