"""The course of a run: probe, pool the facts, check across hosts, run collectives, report."""

import math
import threading
from typing import Any

from commcheck._base import Future
from commcheck._cli.doctor.checks import blocks_collectives, run_checks
from commcheck._cli.doctor.checks.launcher import own_variables_fail
from commcheck._cli.doctor.deadline import (
    COLLECTIVES_GRACE,
    CROSS_CHECK_GRACE,
    FACTS_GRACE,
    RunDeadline,
)
from commcheck._cli.doctor.facts import Facts, JobFacts, Section
from commcheck._cli.doctor.findings import FAILURE, DoctorFinding
from commcheck._cli.doctor.launch import identity
from commcheck._cli.doctor.local import LocalProbes
from commcheck._cli.doctor.options import DoctorOptions
from commcheck._cli.doctor.redact import redact
from commcheck._cli.doctor.rendezvous import links
from commcheck._cli.doctor.rendezvous.exchange import DamagedError, ExchangeError, FactExchange
from commcheck._cli.doctor.rendezvous.master import Master
from commcheck._cli.doctor.report import print_report

_CROSS_CHECK_SECONDS = 4.0  # allows for two lost connection requests
# Once a rank's own variables show that the job is wrong, the full time-out would add little.
_DOOMED_WAIT_FOR_STORE = 15.0
_DOOMED_WAIT_FOR_RANKS = 5.0


class Examination:
    def __init__(self, options: DoctorOptions, deadline: RunDeadline) -> None:
        self._options = options
        self._deadline = deadline
        self._me = identity()
        self._launch = self._me["launch"]
        self._local = LocalProbes(self._me, options, deadline)
        self._master = Master(self._launch, deadline, self._local.plain)
        self._own: Facts = {}
        self._status: int | None = None
        self._obstacle: str | None = "the store stopped answering, or this host stalled"
        self._reporting = threading.Lock()

    def run(self) -> None:
        """Does all that can block. The main thread abandons it at the deadline."""
        try:
            if self._launch["processes"] == 1 and not self._me["rank"]:
                self._run_alone()
            else:
                self._run_together()
            self._obstacle = None
        except ExchangeError as error:
            self._obstacle = str(error)
        except DamagedError as error:
            self._obstacle = f"the network corrupts data: {error}"
        except OSError as error:
            self._obstacle = f"the connection to the store failed: {error.strerror or error}"
        except Exception as error:
            self._obstacle = f"doctor itself raised {error!r}"
        self._local.wait()

    def conclude(self, signal_name: str | None) -> int:
        """The exit status. Prints this rank's own findings unless a report is already out."""
        if self._status is not None:
            return self._status
        own = self._own or self._local_facts(count_hangs=not signal_name)
        job = self._job([redact(self._me | own)], merged=False)
        obstacle = f"doctor received {signal_name}" if signal_name else self._obstacle
        return self._report(job, [_cut_short(redact(obstacle)).at(job.members)] if obstacle else [])

    def close(self) -> None:
        self._local.close()

    def _run_alone(self) -> None:
        if self._launch["address"] and self._launch["port"] and not self._launch["agent_store"]:
            self._look_at_master()
        self._local.wait()
        self._own = self._local_facts()
        job = self._job([redact(self._me | self._own)])
        if self._can_run_collectives(job):
            job.members[0].update(redact(self._collectives(job.backend, store=None)))
        self._report(job)

    def _look_at_master(self) -> None:
        """With no other rank, see whether a job could use the address."""
        self._master.resolve()
        if not self._master.is_this_host or not self._master.port_is_free():
            self._master.attempt()

    def _run_together(self) -> None:
        if not (exchange := self._reach_store()):
            return
        many_hosts = exchange.join(self._longest_wait(_DOOMED_WAIT_FOR_RANKS))
        self._local.wait()
        self._own = self._local_facts()
        if many_hosts:
            self._own["listeners"] = links.listen(self._me | self._own)

        def job() -> JobFacts:
            return self._job(exchange.members)

        plan = exchange.round("facts", self._own, lambda: _plan_cross_checks(job()), FACTS_GRACE)
        backend = exchange.round(
            "cross",
            self._cross_check(plan),
            lambda: self._can_run_collectives(job()) and job().backend,
            CROSS_CHECK_GRACE,
        )
        store = [self._launch["address"], self._launch["port"], exchange.prefix]
        outcome = self._collectives(backend, store) if backend else Facts()
        # Rank 0 prints before any rank exits, since a launcher then ends the rest.
        self._status = exchange.round(
            "end",
            outcome,
            lambda: self._report(self._job(exchange.members + exchange.latecomers())),
            COLLECTIVES_GRACE,
        )
        exchange.leave()

    def _reach_store(self) -> FactExchange | None:
        launch = self._launch
        if launch["rank"] is None or not launch["address"] or not launch["port"]:
            return None
        if launch["hosts_store"]:
            self._master.resolve()
            self._master.host(self._local.with_torch)
            probe = self._master.store_probe
            if probe and "port" not in probe.facts():
                return None
        store = self._master.connect(self._longest_wait(_DOOMED_WAIT_FOR_STORE))
        return FactExchange(store, self._me, self._deadline) if store else None

    def _longest_wait(self, if_doomed: float) -> float:
        return if_doomed if own_variables_fail(self._me) else math.inf

    def _local_facts(self, count_hangs: bool = True) -> Facts:
        facts = self._local.facts(count_hangs)
        facts["master"] = dict(self._master.facts)
        store = self._master.store_probe
        failed = store and "port" not in store.facts() and (count_hangs or store.done())
        if store and failed and (fault := store.fault()):
            facts["faults"]["store"] = fault
        return facts

    def _cross_check(self, plan: Section) -> Facts:
        seconds = max(0.3, min(_CROSS_CHECK_SECONDS, self._deadline.left(CROSS_CHECK_GRACE)))
        broken = Future(lambda: links.find_broken(plan["links"], self._me["id"], seconds))
        unshared = self._local.find_unshared(plan["writers"], seconds)
        broken.wait(math.inf)
        return Facts(broken_links=broken.result(), unshared=unshared)

    def _can_run_collectives(self, job: JobFacts) -> bool:
        in_time = self._deadline.left(COLLECTIVES_GRACE) > 1.5
        return in_time and not any(blocks_collectives(finding) for finding in run_checks(job))

    def _collectives(self, backend: str, store: list[Any] | None) -> Facts:
        probe = self._local.with_torch.start(
            "collectives",
            backend=backend,
            store=store,
            rank=self._me["rank"],
            size=self._launch["size"],
            gpu=self._own["gpu"].get("own", 0),
            seconds=self._deadline.left(COLLECTIVES_GRACE) - 0.5,
        )
        self._deadline.wait_for(probe.done, COLLECTIVES_GRACE)
        fault = probe.fault()
        faults = self._own["faults"] | ({"collectives": fault} if fault else {})
        return Facts(collectives={"passed": not fault}, faults=faults)

    def _job(self, members: list[Facts], merged: bool = True) -> JobFacts:
        return JobFacts(members, merged, self._options.backend)

    def _report(self, job: JobFacts, extra: list[DoctorFinding] | None = None) -> int:
        with self._reporting:
            if self._status is None:
                findings = run_checks(job) + (extra or [])
                print_report(job, findings, self._deadline.elapsed, self._options.json)
                self._status = int(any(finding.severity == FAILURE for finding in findings))
            return self._status


def _plan_cross_checks(job: JobFacts) -> Section:
    writers = {
        path: member["id"]
        for member in reversed(job.members)
        for path, directory in member.get("directories", {}).items()
        if directory.get("written")
    }
    return {"links": links.plan(job), "writers": writers}


def _cut_short(cause: str) -> DoctorFinding:
    return DoctorFinding(
        "run.incomplete",
        FAILURE,
        "this rank could not finish, and reports only what it found itself",
        "Read the other ranks' reports. If ranks start far apart, raise --timeout.",
        (cause,),
    )
