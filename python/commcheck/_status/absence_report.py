"""The words of a diagnosis: the report that all ranks raise or log when some are absent. Pure."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from commcheck._base import (
    DEAD,
    RUNNING,
    STOPPED,
    message,
    name_ranks,
    name_seconds,
    name_some,
    table,
    table_of,
    timings,
)
from commcheck._protocol import MISSING, Verdict
from commcheck._status.diagnosis import Certainty, Diagnosis, RankStatus, diagnose

_MOST_SHOWN = 7


class Presence(NamedTuple):
    """A rank that is in the call, although the round has not counted it."""

    site: str
    waited: float  # while it saw the round open, which no delay in asking it changes
    moving: str  # its part in an unfinished transfer


class Stall(NamedTuple):
    """A call that has not ended."""

    title: str
    waited: float
    arrived: Mapping[int, str]  # the site of each rank that is known to have made it
    suspects: Collection[int]  # the other ranks, and those that are gone
    gone: Collection[int] = ()  # those that have ended the wait early
    here: Mapping[int, Presence] = {}
    number: int = 0  # of a checked call, whose ranks have all made the one before
    holding_up: Collection[int] | None = None  # if not all suspects are known to be absent


def least_wait(waited: float) -> float:
    """How long a rank must have waited to count as the victim of another."""
    return min(timings.least_wait, waited / 2)


def write_report(stall: Stall, statuses: Mapping[int, RankStatus]) -> Verdict:
    here = stall.here
    absent = [rank for rank in stall.suspects if rank not in here]
    causes = absent if stall.holding_up is None else stall.holding_up
    diagnosis = diagnose(stall.gone or causes, statuses, least_wait(stall.waited), stall.waited)
    if diagnosis.deadlock:
        return write_deadlock(diagnosis, statuses)
    stalled = [rank for rank, presence in here.items() if presence.moving]
    # With everybody present by now, the one that has waited least came too late.
    least = min((presence.waited for presence in here.values()), default=0.0)
    last = [rank for rank, presence in here.items() if presence.waited <= least]
    culprits = sorted(diagnosis.culprits or stalled or last)

    shown = dict.fromkeys([*culprits, *absent, *diagnosis.victims])
    doing = {
        rank: f"waiting at {site}" for rank, site in stall.arrived.items() if rank not in shown
    }
    for rank, (site, _, moving) in here.items():
        verb = moving or ("arrived just too late" if rank in culprits else "waiting")
        doing[rank] = f"{verb} at {site}"
    suspects = set(stall.suspects)
    descriptions = {
        rank: describe_rank(
            statuses[rank], stall.number * (rank in suspects), diagnosis.victims.get(rank)
        )
        for rank in shown
        if rank not in here
    }
    whom = name_ranks(culprits) if culprits else "the other ranks"
    what = f"a transfer on {whom}" if culprits and culprits == sorted(stalled) else whom
    lines = table_of(doing, 5) + table_of_ranks(descriptions, statuses)
    headline = f"{stall.title} waited {name_seconds(stall.waited)} for {what}"
    return Verdict(MISSING, (), culprits, message(headline, lines))


def write_deadlock(diagnosis: Diagnosis, statuses: Mapping[int, RankStatus]) -> Verdict:
    culprits, waits = diagnosis.culprits, diagnosis.deadlock
    others = waits.keys() - culprits
    sides = name_ranks(culprits) + (f" and {name_ranks(others)}" if others else "")
    headline = f"deadlock: {sides} wait for each other in calls that do not match"
    lines = table_of({rank: f"waiting in {w.title} at {w.site}" for rank, w in waits.items()})
    if diagnosis.certainty is not Certainty.CERTAIN:
        headline = f"likely {headline}"
        stacks = {
            rank: f"now in {statuses[rank].answer['stack']}"
            for rank, wait in waits.items()
            if wait.certainty is Certainty.POSSIBLE
        }
        lines += table_of(stacks, 4)
        lines += ["  It is not certain, because another thread or a time limit could end a wait."]
    return Verdict(MISSING, (), culprits, message(headline, lines))


def table_of_ranks(
    descriptions: Mapping[int, str], statuses: Mapping[int, RankStatus]
) -> list[str]:
    """In the order given, with hosts and pids. Among many ranks, equal descriptions share a row."""
    kinds: dict[object, list[int]] = {}
    for rank, description in descriptions.items():
        kinds.setdefault(rank if len(descriptions) <= _MOST_SHOWN else description, []).append(rank)
    rows = [
        (r, _locate([statuses[each] for each in r]) + descriptions[r[0]]) for r in kinds.values()
    ]
    return table(rows, _MOST_SHOWN)


def describe_rank(
    status: RankStatus, number: int = 0, awaited: Collection[int] | None = None
) -> str:
    """What a rank is doing. It is absent from checked call `number`, and waits for `awaited`."""
    answer = status.answer
    if answer:
        # Without the guard, a rank may have finished any number of plain calls.
        last = f"; last finished {answer['last']}" if answer["last"] else "; no call seen to finish"
    else:
        last = f"; last seen in call {number - 1} or later" if number > 1 else ""

    if status.exit_reason:
        return (
            status.exit_reason + last + (f"; it was in\n{s}" if (s := answer.get("stack")) else "")
        )
    if status.state == DEAD:
        return f"killed: its process is gone (a signal, a crash or the out-of-memory killer){last}"
    if status.state == STOPPED:
        return f"alive but not answering: its process is stopped{last}"
    if not status.joined:
        hint = "call commcheck.watch() early to see where it is"
        return f"never joined: it has made no checked call\n{hint}"
    if not status.answered:
        if status.state == RUNNING:
            return f"alive but not answering: it holds the GIL, or cannot reach the store{last}"
        return f"not answering: killed, stopped, holding the GIL or cut off from the store{last}"
    wait = status.wait
    if wait and (awaited or wait.certainty is not Certainty.POSSIBLE):
        where = f" on another group, of {name_ranks(wait.needs)}" if answer["elsewhere"] else ""
        whom = f", for {name_ranks(awaited)}" if awaited else ""
        state = f"alive, waiting in {wait.title}{where}{whom}"
    else:
        state = "alive, but has destroyed its process group" if answer["destroyed"] else "alive"
    return f"{state}{last}; now in\n{answer['stack']}"


def _locate(statuses: list[RankStatus]) -> str:
    known = [status.who for status in statuses if status.who]
    if not known:
        return ""
    pids = "pid" if len(known) == 1 else "pids"
    return f"{name_some(who.host for who in known)}, {pids} {name_some(who.pid for who in known)}, "
