"""Rank 0's record of the run: prints results as they come, and keeps the files current."""

import contextlib
import sys
import threading
from collections.abc import Callable
from dataclasses import asdict
from datetime import datetime, timezone
from functools import partial
from pathlib import Path

from commcheck._base import clock, name_exception
from commcheck._cli.bench.findings import ERROR, USAGE, BenchFinding, exit_status
from commcheck._cli.bench.latencies import RankSummary
from commcheck._cli.bench.options import NCCL_TESTS, BenchOptions
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import BenchPlan, Case, variants
from commcheck._cli.bench.report import gates
from commcheck._cli.bench.report.baseline import Baseline
from commcheck._cli.bench.report.files import check_files
from commcheck._cli.bench.report.nccl_format import NcclTestsPrinter
from commcheck._cli.bench.report.table import TablePrinter, verdict_lines
from commcheck._cli.bench.report.terminal import Terminal
from commcheck._cli.bench.results import BenchJob, BenchReport, CaseResult, Pairs
from commcheck._cli.output_file import replace_file

Figures = dict[str, list[RankSummary]]
"""For each variant of a case, every rank's summary."""


class Recorder:
    """`finish` comes from the main thread; everything else from the measuring thread."""

    def __init__(self, options: BenchOptions) -> None:
        self._options = options
        self._workload = options.workload
        self._baseline: Baseline | None = None
        self._expected_job: BenchJob | None = None
        self._lock = threading.Lock()
        self._next_save = 0.0
        self._held_back: dict[Case, Figures] = {}
        self._announced: set[str] = set()
        self.started = False

    def prepare(self, plan: BenchPlan, placement: Placement, backend: str) -> None:
        self._baseline = check_files(self._options)
        if self._baseline:
            self._baseline.require_comparable(plan, placement.size, backend)
        self._expected_job = BenchJob(placement.launcher, backend, None, {}, [])

    def give_up(self, ending: list[BenchFinding]) -> None:
        """Records a run that never began, or an earlier run's files would pass for this one's."""
        if self._expected_job and all(finding.kind != USAGE for finding in ending):
            report = self._new_report(self._expected_job, ["no measurement began"], None)
            report.findings = list(ending)
            self._save(report)

    def start(self, job: BenchJob, plan: BenchPlan, pairs: Pairs | None) -> None:
        options, workload = self._options, self._workload
        self._start = clock.now()
        self._report = self._new_report(job, self._notes(job, plan), pairs)
        steps = (len(plan.cases) + (pairs.rounds if pairs else 0)) * workload.run_cycles
        self._terminal = Terminal(workload.duration or steps or None)
        self._printer: TablePrinter | NcclTestsPrinter
        if workload.format == NCCL_TESTS:
            self._printer = NcclTestsPrinter(self._terminal, self._report, options.average)
        else:
            self._printer = TablePrinter(self._terminal, self._report)
        with self._lock:
            self.started = True
            self._update("starting", steps=0)
            self._printer.header(plan)

    def add_case(self, case: Case, latest: Figures, total: Figures) -> None:
        with self._lock:
            for variant, ranks in total.items():
                result = CaseResult.of(case, variant, ranks, self._workload.check)
                self._report.results[case, variant] = result
            self._update(case.series)
            if self._workload.duration:  # a soak prints its totals once, at the end
                self._held_back[case] = total
            else:
                self._printer.row(case, latest)

    def add_pair_round(self) -> None:
        with self._lock:
            self._update("pairs")

    def finish(self, ending: list[BenchFinding]) -> int:
        """Writes the report and returns the exit status."""
        # Never released: the measuring thread adds nothing more. It may also be stuck in a write.
        self._lock.acquire(timeout=5)
        options, report = self._options, self._report
        report.ended, report.cut_short = True, bool(ending)
        report.elapsed_s = clock.now() - self._start
        report.findings = gates.faults(report) + ending
        if not ending and options.min_busbw is not None:
            report.findings += gates.below_bandwidth(report, options.min_busbw)
        if not ending and self._baseline:
            report.findings += gates.below_baseline(report, self._baseline, options.tolerance)
        self._save(report)
        try:
            self._terminal.close()
            for case, figures in self._held_back.items():
                self._printer.row(case, figures)
            self._printer.footer()
        except OSError as error:
            if not isinstance(error, BrokenPipeError):  # a full disk, not `| head`
                with contextlib.suppress(OSError):
                    print(*verdict_lines(report), sep="\n", file=sys.stderr)
        return exit_status(report.findings)

    def _update(self, activity: str, steps: int = 1) -> None:
        report, now = self._report, clock.now()
        report.elapsed_s = now - self._start
        self._terminal.advance(
            activity, steps, report.elapsed_s if self._workload.duration else None
        )
        if now < self._next_save:
            return
        report.findings = gates.faults(report)
        # A full disk is reported by `finish`, and is no reason to stop measuring.
        _write(self._options.output_file, report.to_json)
        self._next_save = now + 10 * (clock.now() - now)  # saving takes a tenth at most
        if self._workload.duration:
            for finding in report.findings:
                subject = finding.message.partition(": ")[0]
                if subject not in self._announced:
                    self._announced.add(subject)
                    self._printer.remark(f"after {report.elapsed_s:.0f} s: {finding.message}")

    def _notes(self, job: BenchJob, plan: BenchPlan) -> list[str]:
        notes = [f"skipped: {reason}" for reason in plan.skipped]
        if len(job.members) == 1:
            notes.append("only 1 rank took part, so no data crossed any link")
        if self._baseline:
            wanted = {(case, how) for case in plan.cases for how in variants(case, self._workload)}
            shared = len(wanted & self._baseline.median_us.keys())
            notes.append(f"the baseline covers {shared} of {len(wanted)} results")
            if plan.pair_bytes and plan.pair_bytes != self._baseline.pair_bytes:
                notes.append("the baseline has no pairs of this size, so it does not gate them")
        return notes

    def _new_report(self, job: BenchJob, notes: list[str], pairs: Pairs | None) -> BenchReport:
        gate_settings = ("timeout", "min_busbw", "tolerance", "slow_below")
        settings = {name: getattr(self._options, name) for name in gate_settings}
        started = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return BenchReport(started, job, asdict(self._workload) | settings, notes, pairs)

    def _save(self, report: BenchReport) -> None:
        """The JSON goes first, since a launcher may not wait for the charts."""
        report.findings += _write(self._options.output_file, report.to_json)
        if failure := _write(self._options.html, partial(_page, report)):
            report.findings += failure
            _write(self._options.output_file, report.to_json)


def _page(report: BenchReport) -> str:
    from commcheck._cli.bench.report.page import render_page

    return render_page(report)


def _write(path: Path | None, render: Callable[[], str]) -> list[BenchFinding]:
    try:
        if path:
            replace_file(path, render())
    except Exception as error:  # a broken matplotlib must not cost the verdict
        cause = error.strerror if isinstance(error, OSError) else None
        return [BenchFinding(ERROR, f"cannot write {path}: {cause or name_exception(error)}")]
    return []
