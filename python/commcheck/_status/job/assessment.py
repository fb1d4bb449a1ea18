"""From the ranks' records to the report of a job. Pure.

Who is to blame for a stall, and the words for it, are those of the errors and warnings.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from commcheck._base import DEAD, STOPPED, message, name_ranks, name_seconds, table_of, timings
from commcheck._status.absence_report import (
    Stall,
    describe_rank,
    least_wait,
    table_of_ranks,
    write_report,
)
from commcheck._status.diagnosis import (
    Certainty,
    RankStatus,
    Wait,
    diagnose,
    holding_up,
    posted_calls,
)
from commcheck._status.job import lateness, model
from commcheck._status.job.model import FAULT, STALL, JobFinding, JobReport, RankRecord
from commcheck._status.job.progress import PLAIN
from commcheck._status.job_id import Job

TERMINATED = "terminated by SIGTERM"
ABORTED = "aborted by an exception in C++"
CLEAN_EXITS = "exited", "destroyed its process group"

_SEVERITIES = FAULT, STALL, model.WARNING, model.RECOVERED
_MOST_STALLS = 8
# A rank that ends so has most likely been brought down by another.
_CONSEQUENCE = re.compile(
    r"^aborted|with (RuntimeError|Dist\w+): .*(gloo|nccl|pair closure|store|socket|timed out!)",
    re.I,
)


def assess(
    job: Job,
    records: Mapping[int, RankRecord],
    ended: bool,
    verdict: Sequence[JobFinding] = (),
    gaps: Sequence[str] = (),
) -> JobReport:
    """`verdict` has what was found when the job's files were written."""
    ranks = [_with_states(records.get(rank) or RankRecord(rank)) for rank in range(job.size)]
    late = lateness.of_ranks({r.rank: p for r in ranks if (p := r.status.answer.get("pace"))})
    ranks = [record._replace(lateness=late.get(record.rank)) for record in ranks]
    found = _distinct([*(each for record in ranks for each in record.findings), *verdict])
    found = [_as_it_ended(each, ranks) for each in found]
    faults, stalls = ([each for each in found if each.severity == s] for s in (FAULT, STALL))
    if not faults and not (ended and stalls):
        deaths, now = _deaths(ranks, ended), _stalls(ranks, ended)
        if any(each.ranks for each in now) or not stalls:  # the same, but up to date
            found = [each for each in found if each.severity != STALL]
            dead = {rank for each in deaths for rank in each.ranks}
            found += [each for each in now if not (each.ranks and dead.issuperset(each.ranks))]
        found += deaths
        if ended and not _is_grave(found):
            found += _unexplained_end(ranks)
    unended = [r.rank for r in ranks if r.status.who and not r.status.is_gone]
    if ended and unended and not _is_grave(found):
        gaps = [*gaps, f"there is no last record of {name_ranks(unended)}: killed or running"]
    if ended and gaps:
        text = message("this report is partial", [f"  {gap}" for gap in gaps])
        found.append(JobFinding("partial", text))
    found = [_with_hosts(each, ranks) for each in sorted(found, key=_precedence)]
    activities = {record.rank: _activity(record, ended) for record in ranks}
    return JobReport(job, _state(found, ranks, ended, gaps), found, ranks, activities, gaps)


def stall_threshold(records: Iterable[RankRecord]) -> float:
    """After how long a wait is a stall: well beyond the job's own pace, but no later than it warns.

    The longest pause is left out, since that of the job's start says nothing of its steps.
    """
    pace, patience = 0.0, timings.warn_after
    for record in records:
        pauses = sorted(b.time - a.time for a, b in itertools.pairwise(record.calls))
        pace = max([pace, *pauses[-2:-1]])
        patience = record.status.answer.get("patience") or patience
    return min(max(timings.least_stall, 2 * pace), patience)


def _is_grave(findings: Iterable[JobFinding]) -> bool:
    return any(each.severity in (FAULT, STALL) for each in findings)


def _distinct(findings: Iterable[JobFinding]) -> list[JobFinding]:
    kept: dict[object, JobFinding] = {}
    for each in findings:
        key = each.kind, each.call or each.headline
        if key not in kept or each.severity == model.RECOVERED:
            kept[key] = each
    return list(kept.values())


def _as_it_ended(finding: JobFinding, ranks: Sequence[RankRecord]) -> JobFinding:
    """A program may make more calls while an exception is on its way up."""
    if finding.severity != model.RECOVERED:
        return finding
    start = " ".join(finding.headline.split())[:200]
    is_fatal = any(start in record.status.exit_reason for record in ranks)
    return finding._replace(severity=FAULT) if is_fatal else finding


def _precedence(finding: JobFinding) -> tuple[object, ...]:
    """Ranks go missing because of other faults, and seldom the other way round."""
    severity = _SEVERITIES.index(finding.severity) if finding.severity in _SEVERITIES else 9
    return severity, finding.kind in ("missing_rank", "partial"), not finding.ranks, finding.time


def _with_hosts(finding: JobFinding, ranks: Sequence[RankRecord]) -> JobFinding:
    hosts = [ranks[rank].host for rank in finding.ranks if 0 <= rank < len(ranks)]
    return finding._replace(hosts=sorted({*filter(None, hosts), *finding.hosts}))


def _with_states(record: RankRecord) -> RankRecord:
    """A call log may be newer than the rest of its record."""
    status, calls = record.status, record.calls
    if status.answer and (later := [call for call in calls if call.time > record.time]):
        answer = status.answer.copy()
        answer["counts"] = {name: dict(each) for name, each in answer["counts"].items()}
        for call, counts in itertools.product(later, answer["counts"].values()):
            if call.sequence in counts:
                counts[call.sequence] = max(counts[call.sequence], call.number)
        answer["wait"], answer["still"] = None, 0.0
        return record._replace(status=status._replace(answer=answer))
    if (wait := status.wait) is None:
        return record
    calls = [
        each._replace(state=model.WAITING)
        if each[:2] == wait.call[1:] and each.state == model.MADE
        else each
        for each in calls
    ]
    return record._replace(calls=calls)


def _has_crashed(status: RankStatus) -> bool:
    return status.exit_reason not in ("", TERMINATED, *CLEAN_EXITS)


def _was_killed(status: RankStatus) -> bool:
    return status.state == DEAD and not status.exit_reason


def _deaths(ranks: Sequence[RankRecord], ended: bool) -> list[JobFinding]:
    """The ranks that have died of their own accord."""
    crashed = [
        r for r in ranks if _has_crashed(r.status) and not _CONSEQUENCE.search(r.status.exit_reason)
    ]
    killed = [r for r in ranks if _was_killed(r.status)]
    if ended and not _outlived(killed, ranks):
        killed = []
    found = [_death("rank_error", "failed", crashed)] if crashed else []
    verb = "was killed" if len(killed) == 1 else "were killed"
    return found + ([_death("missing_rank", verb, killed)] if killed else [])


def _outlived(killed: Sequence[RankRecord], ranks: Sequence[RankRecord]) -> bool:
    """Whether these have died before the others, rather than with the whole job."""
    return any(r.status.who and not _was_killed(r.status) for r in ranks) and bool(killed)


def _death(kind: str, verb: str, records: Sequence[RankRecord]) -> JobFinding:
    statuses = {record.rank: record.status for record in records}
    lines = table_of_ranks({record.rank: _activity(record, True) for record in records}, statuses)
    last = records[0].calls[-1][:2] if records[0].calls else None
    text = message(f"{name_ranks(statuses)} {verb}", lines)
    return JobFinding(kind, text, sorted(statuses), (), FAULT, records[0].time, last)


def _unexplained_end(ranks: Sequence[RankRecord]) -> list[JobFinding]:
    """No rank is to blame where all were killed, or were cut off by something unknown."""
    if failed := [record for record in ranks if _has_crashed(record.status)]:
        return [_death("rank_error", "failed", failed)._replace(ranks=())]
    if killed := [record.rank for record in ranks if _was_killed(record.status)]:
        text = f"the job was killed: {name_ranks(killed)} ended without a word, with no stall"
        return [JobFinding("killed", text, severity=FAULT)]
    return []


def _stalls(ranks: Sequence[RankRecord], ended: bool) -> list[JobFinding]:
    statuses, threshold = _while_alive(ranks, ended), stall_threshold(ranks)
    waits = _waits(statuses)
    longest: dict[object, Wait] = {}
    for wait in sorted(waits.values(), key=lambda wait: -wait.seconds):
        if wait.seconds >= threshold and not wait.failed:
            longest.setdefault(wait.call, wait)
    found: list[JobFinding] = []
    for wait in list(longest.values())[:_MOST_STALLS]:
        blamed = {rank for each in found for rank in each.ranks}
        finding = _stall(wait, waits, statuses, threshold)
        if finding and not (found and blamed.issuperset(finding.ranks)):
            found.append(finding)
    if any(each.ranks for each in found):
        return found
    return _standstill(ranks, statuses, threshold, ended) or found


def _while_alive(ranks: Sequence[RankRecord], ended: bool) -> dict[int, RankStatus]:
    """The ranks as they were before the job was ended. A silent one's old answer is no proof."""
    newest: dict[str, float] = {}
    for record in ranks:
        newest[record.host] = max(newest.get(record.host, 0.0), record.time)
    statuses = {}
    for record in ranks:
        status = record.status
        is_fresh = record.time >= newest[record.host] - timings.record_life
        if status.exit_reason == TERMINATED or _CONSEQUENCE.search(status.exit_reason):
            status = status._replace(exit_reason="", state=None, answered=True)
        elif ended and _was_killed(status):
            status = status._replace(state=None, answered=is_fresh)
        if not (status.answered or status.exit_reason):
            status = status._replace(answer={})
        statuses[record.rank] = status
    waits = _waits(statuses)
    plain = [rank for rank, wait in waits.items() if wait.numbering == PLAIN]
    if len(plain) < len(waits):
        for rank in plain:  # As the warning of the checked call has it: this rank is late for that.
            statuses[rank] = statuses[rank]._replace(answer={**statuses[rank].answer, "wait": None})
    return statuses


def _waits(statuses: Mapping[int, RankStatus]) -> dict[int, Wait]:
    return {rank: wait for rank, s in statuses.items() if not s.is_gone and (wait := s.wait)}


def _stall(
    wait: Wait, waits: Mapping[int, Wait], statuses: Mapping[int, RankStatus], threshold: float
) -> JobFinding | None:
    members = [rank for rank in wait.needs if rank in statuses]
    counts = {rank: statuses[rank].calls_made(wait.numbering, wait.sequence) for rank in members}
    posted = posted_calls([wait, *waits.values()])[wait.call]
    absent = holding_up(wait.number, counts, statuses, posted) or [
        rank for rank in members if counts[rank] is None and not statuses[rank].joined
    ]
    present = {rank: each for rank, each in waits.items() if each.call == wait.call}
    if wait.certainty is Certainty.POSSIBLE and not absent:
        return None
    if wait.certainty is Certainty.POSSIBLE and wait.numbering == PLAIN:  # or a long backward pass
        culprits = diagnose(absent, statuses, least_wait(wait.seconds)).culprits
        if any(statuses[rank].answer.get("still", threshold) < threshold / 2 for rank in culprits):
            return None
    call = None if wait.numbering == PLAIN else wait.call[1:]
    if absent:
        arrived = {rank: each.site for rank, each in present.items()}
        stall = Stall(wait.title, wait.seconds, arrived, absent, holding_up=absent)
        verdict = write_report(stall, statuses)
        kind = model.kind_of_stall(verdict.message)
        return JobFinding(kind, verdict.message, verdict.ranks, (), STALL, call=call)
    lines = table_of({r: f"waiting in {w.title} at {w.site}" for r, w in present.items()}, 5)
    lines += table_of({r: "not known to have made it" for r in members if counts[r] is None})
    headline = f"{wait.title} has not finished in {name_seconds(wait.seconds)}"
    return JobFinding("stall", message(headline, lines), (), (), STALL, call=call)


def _standstill(
    ranks: Sequence[RankRecord], statuses: Mapping[int, RankStatus], threshold: float, ended: bool
) -> list[JobFinding]:
    """Where no call shows for whom it waits: stopped ranks, or a job in which nothing moves."""
    if stopped := [rank for rank, each in statuses.items() if each.state == STOPPED]:
        lines = table_of_ranks({rank: _activity(ranks[rank], ended) for rank in stopped}, statuses)
        text = f"{name_ranks(stopped)} {'is' if len(stopped) == 1 else 'are'} stopped"
        return [JobFinding("stall", message(text, lines), stopped, (), STALL)]
    running = {rank: s.answer for rank, s in statuses.items() if s.answered and not s.is_gone}
    blocked = {r for r in running if (w := statuses[r].wait) and w.certainty > Certainty.POSSIBLE}
    if not running or blocked:
        return []
    still = min(answer["still"] for answer in running.values())
    loading = [rank for rank, answer in running.items() if answer.get("loading")]
    patience = max(answer["patience"] for answer in running.values()) or timings.warn_after
    if still < (threshold if len(loading) == len(running) else patience):
        return []
    lines = table_of({rank: f"in {answer['stack']}" for rank, answer in running.items()}, 4)
    headline = f"no rank has made a call or moved to another line for {name_seconds(still)}"
    return [JobFinding("stall", message(headline, lines), loading, (), STALL)]


def _activity(record: RankRecord, ended: bool) -> str:
    status, answer = record.status, record.status.answer
    if status.who is None:
        return "unknown: there is no record of it" if status.joined else describe_rank(status)
    last = f"its last call was {c[-1].title} at {c[-1].site}" if (c := record.calls) else ""
    stack = record.stack
    # It may have been stopped just after its answer.
    if (status.answered and status.state != STOPPED) or status.exit_reason:
        if (wait := status.wait) and wait.certainty is not Certainty.POSSIBLE:
            doing = f"waiting in {wait.title}"
        else:
            doing = "waiting for its DataLoader" if answer.get("loading") else "running"
        if status.exit_reason == TERMINATED:
            doing = f"{TERMINATED} while {doing}"
        elif status.exit_reason:
            doing = status.exit_reason
        elif ended:
            doing = f"was {doing}"
        if not doing.endswith(")") and last and (ended or status.exit_reason):
            doing += f"; {last}"
        return f"{doing}\n{stack}" if stack else doing
    doing = describe_rank(status._replace(answer={}))
    return "\n".join(filter(None, [doing, last, stack and f"last seen in {stack}"]))


def _state(
    findings: Sequence[JobFinding], ranks: Sequence[RankRecord], ended: bool, gaps: Sequence[str]
) -> str:
    if _is_grave(findings):
        return model.FAULTED if findings[0].severity == FAULT else model.STALLED
    if not ended:
        return model.MOVING if any(each.status.answered for each in ranks) else model.UNKNOWN
    exits = {each.status.exit_reason for each in ranks if each.status.who}
    if TERMINATED in exits:
        return model.TERMINATED_JOB
    return model.UNKNOWN if gaps else model.HEALTHY
