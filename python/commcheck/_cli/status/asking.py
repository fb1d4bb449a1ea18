"""Finds jobs, and collects their ranks' records: through the store, and from the live files."""

from __future__ import annotations

import functools
import time

from commcheck._base import Deadline, Future, Identity, name_ranks, process, timings
from commcheck._cli.status.job_store import open_store, parse_address
from commcheck._status import (
    Certainty,
    Job,
    JobReport,
    RankRecord,
    assessment,
    job_model,
    polling,
    reports,
    runtime,
)
from commcheck._store import StoreClient, StoreLost
from commcheck._torch.stores import PrefixedClient

_LONGEST = 3.6  # so that the command ends within 5 s
_PAUSE = 0.25


class NoSuchJob(Exception):
    pass


def ask_jobs(address: tuple[str, int] | None) -> list[JobReport]:
    """The job at that store, or else all that have a running rank on this machine."""
    deadline, me = Deadline(_LONGEST), process.identify(0.0)
    local = {file.job.id: file.job for _, file in runtime.read_all(me) if runtime.is_running(file)}
    if address is not None:
        return [_ask_at(address, list(local.values()), me, deadline)]
    jobs = sorted(local.values(), key=lambda job: -job.started)
    futures = [Future(functools.partial(_ask_local, job, me, deadline)) for job in jobs]
    for future in futures:
        future.wait(60.0)  # each keeps to the deadline
    if found := [report for future in futures if (report := future.result())]:
        return found
    raise NoSuchJob(
        "no job of yours is running on this machine. One is found once it is guarded, has made a "
        "checked call or has called commcheck.watch(). For a job elsewhere, give HOST:PORT; for "
        "one that has ended, run `commcheck report`."
    )


def _ask_at(
    address: tuple[str, int], local: list[Job], me: Identity, deadline: Deadline
) -> JobReport:
    name = "{}:{}".format(*address)
    try:
        store, job = open_store(address)
    except StoreLost as error:
        # Its host may be the rank that is stopped.
        job = next((j for j in local if j.store and parse_address(j.store) == address), None)
        if job and (report := _Asker(job, me, None, str(error)).follow(deadline)):
            return report
        raise NoSuchJob(f"cannot reach a store at {name}: {error}") from None
    if job is None:
        store.close()
        raise NoSuchJob(f"no job at {name} is guarded, has made a checked call or called watch()")
    if (report := _Asker(job, me, store).follow(deadline)) is None:
        raise NoSuchJob(f"the job at {name} has ended; `commcheck report` explains how")
    return report


def _ask_local(job: Job, me: Identity, deadline: Deadline) -> JobReport | None:
    store, trouble = None, "its address is not known"
    try:
        if job.store:
            store, found = open_store(parse_address(job.store))
            if found is None or found.id != job.id:
                store.close()
                store, trouble = None, "the job's keys are not found there"
    except (StoreLost, ValueError) as error:
        trouble = str(error)
    return _Asker(job, me, store, trouble).follow(deadline)


class _Asker:
    def __init__(
        self, job: Job, who: Identity, store: PrefixedClient | None, trouble: str = ""
    ) -> None:
        self.job = job
        self.who = who
        self.client = StoreClient(store)
        self.client.lost = "" if store else trouble
        self._store = store

    def neighbour(self, rank: int) -> None:
        """Their live records say more."""

    def follow(self, deadline: Deadline) -> JobReport | None:
        """A wait that has just begun may be a stall, so it is followed until that is known."""
        try:
            report = self._ask(deadline)
            took, waits = deadline.elapsed, _open_waits(report)
            while report.status == job_model.MOVING and waits:
                if deadline.remaining < _PAUSE + min(took, timings.least_answer):
                    break
                time.sleep(_PAUSE)
                report = self._ask(deadline.extended(timings.least_answer))
                waits &= _open_waits(report)
        finally:
            if self._store:
                self._store.close()
        known = [record.status for record in report.ranks if record.status.who]
        return None if all(status.is_gone for status in known) else report

    def _ask(self, deadline: Deadline) -> JobReport:
        job, asked = self.job, {}
        if not self.client.lost:
            seconds = min(timings.report + job.size * timings.answer_per_rank, deadline.remaining)
            statuses = polling.look_for(self, range(job.size), {"record": True}, {}, seconds, False)
            asked = reports.records_of(statuses)
        files = (file for _, file in runtime.read_all(self.who) if file.job.id == job.id)
        live = {file.record.rank: file.record for file in files}
        records: dict[int, RankRecord] = reports.with_live_records(asked, live)
        gaps = []
        if self.client.lost and (unheard := set(range(job.size)) - live.keys()):
            records = dict(live)
            gaps = [f"{name_ranks(unheard)} cannot be asked through the store: {self.client.lost}"]
        return assessment.assess(job, records, ended=False, gaps=gaps)


def _open_waits(report: JobReport) -> set[object]:
    """What may turn out to be a stall: the ranks' waits, and their lines where none shows waits."""
    found: set[object] = set()
    for record in report.ranks:
        status, last = record.status, record.calls[-1][:2] if record.calls else None
        if status.answered and (wait := status.wait) and wait.certainty > Certainty.POSSIBLE:
            found.add((record.rank, wait.call))
        elif status.answered and (status.wait or status.answer.get("may_wait")):
            found.add((record.rank, last, status.answer["stack"]))
    return found
