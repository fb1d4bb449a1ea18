"""--format nccl-tests: the columns and closing lines that existing parsers expect."""

import statistics

from commcheck._cli.bench.findings import GATE
from commcheck._cli.bench.latencies import RankSummary
from commcheck._cli.bench.plan import MIB, BenchPlan, Case
from commcheck._cli.bench.report.table import pair_lines, verdict_lines
from commcheck._cli.bench.report.terminal import Terminal
from commcheck._cli.bench.results import BenchReport, bandwidths

_CASE = "{:>12}  {:>12}  {:>8}  {:>6}  {:>6}"
_FIGURES = "  {:>7}  {:>6}  {:>6}  {:>6}"


class NcclTestsPrinter:
    def __init__(self, terminal: Terminal, report: BenchReport, average: int) -> None:
        self._terminal, self._report, self._average = terminal, report, average
        self._bus_bandwidth_sum = 0.0
        self._measurements = 0

    def header(self, plan: BenchPlan) -> None:
        report, settings = self._report, self._report.settings
        sizes = [case.size_bytes for case in plan.cases] or [0]
        factor = settings["stepfactor"] or 1
        step = f"{factor}(factor)" if factor > 1 else f"{settings['stepbytes'] or MIB}(bytes)"
        self.remark(f"Collective test starting: {self._program()}")
        self.remark(
            f"nThread 1 nGpus 1 minBytes {settings['minbytes'] or min(sizes)} "
            f"maxBytes {settings['maxbytes'] or max(sizes)} step: {step} "
            f"warmup iters: {settings['warmup_iters']} iters: {settings['iters']} "
            f"agg iters: 1 validation: {settings['check']:d} graph: 0"
        )
        for line in (*report.job.describe(), *report.notes, "", "Using devices"):
            self.remark(line)
        for member in report.job.members:
            index = member.device.partition(":")[2] or "0"
            self.remark(
                f" Rank {member.rank:2} Group  0 Pid {member.pid:6} on {member.host:>10} "
                f"device {index:>2} [{member.bus_id or member.device}] {member.model}"
            )
        self.remark("")
        self.remark(f"{'out-of-place':>73}{'in-place':>31}")
        names = ("size", "count", "type", "redop", "root"), ("time", "algbw", "busbw", "#wrong")
        units = ("(B)", "(elements)", "", "", ""), ("(us)", "(GB/s)", "(GB/s)", "")
        for case, figures in (names, units):
            self.remark((_CASE.format(*case) + 2 * _FIGURES.format(*figures))[2:])

    def row(self, case: Case, figures: dict[str, list[RankSummary]]) -> None:
        root = -1 if case.root is None else case.root
        op = case.op or ("sum" if case.collective == "sendrecv" else "none")
        line = _CASE.format(case.size_bytes, case.count, case.dtype or "char", op, root)
        for ranks in figures.values():
            means = [rank.mean for rank in ranks]
            time = (means[0], statistics.fmean(means), min(means), max(means))[self._average]
            algorithm, bus = bandwidths(case, len(ranks), time)
            wrong = sum(rank.wrong for rank in ranks) if self._report.settings["check"] else "N/A"
            digits = 2 if time < 1e4 else 1 if time < 1e5 else 0
            line += _FIGURES.format(f"{time:.{digits}f}", f"{algorithm:.2f}", f"{bus:.2f}", wrong)
            self._bus_bandwidth_sum += bus
            self._measurements += 1
        self._terminal.print(line)

    def remark(self, line: str) -> None:
        self._terminal.print(f"# {line}".rstrip())

    def footer(self) -> None:
        report = self._report
        # nccl-tests counts the measurements that had wrong values, not the values.
        errors = sum(bool(result.wrong) for result in report.results.values())
        errors += sum(bool(link.wrong) for link in report.pairs.links) if report.pairs else 0
        gate_failed = any(finding.kind == GATE for finding in report.findings)
        gate = "FAILED" if gate_failed else "" if report.settings["min_busbw"] is None else "OK"
        average = self._bus_bandwidth_sum / max(self._measurements, 1)
        if not report.cut_short:  # scripts take these two lines for a run that got to its end
            self.remark(f"Out of bounds values : {errors} {'FAILED' if errors else 'OK'}")
            self._terminal.print(f"# Avg bus bandwidth    : {average:g} {gate}")
        for line in ("", *pair_lines(report.pairs), *verdict_lines(report)):
            self.remark(line)
        if not report.cut_short:
            self.remark(f"Collective test concluded: {self._program()}")

    def _program(self) -> str:
        names = self._report.settings["collectives"]
        return " ".join(f"{name.replace('all_to_all', 'alltoall')}_perf" for name in names)
