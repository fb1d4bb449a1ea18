"""The default output."""

from commcheck._base import name_ranks, ranks_by_value
from commcheck._cli.bench.latencies import RankSummary
from commcheck._cli.bench.plan import CHECKED, PLAIN, BenchPlan, Case
from commcheck._cli.bench.report.terminal import Terminal
from commcheck._cli.bench.results import BenchReport, CaseResult, PairLink, Pairs
from commcheck._cli.numbers import count_of, format_number, format_size

COLUMNS = ("median", "p99", "worst", "algbw", "busbw", "wrong")
UNITS = "Latency is in microseconds, on the slowest rank; bandwidth is in GB/s, from the median."

_WIDTHS = (7, 7, 7, 7, 7, 6)
_HOSTS_LISTED = 16
_LARGEST_MATRIX = 12
_STYLES = {"healthy": "bold green", "failed": "bold red"}


class TablePrinter:
    def __init__(self, terminal: Terminal, report: BenchReport) -> None:
        self._terminal, self._report = terminal, report
        self._last: Case | None = None

    def header(self, plan: BenchPlan) -> None:
        first, *rest = self._report.job.describe()
        self._terminal.print(f"commcheck-bench: {first}", "bold")
        ranks_by_host = ranks_by_value({m.rank: m.host for m in self._report.job.members})
        hosts = [f"{host}: {name_ranks(ranks)}" for host, ranks in ranks_by_host.items()]
        if len(hosts) > _HOSTS_LISTED:
            hosts[_HOSTS_LISTED:] = [f"and {len(hosts) - _HOSTS_LISTED} more hosts"]
        for line in (*hosts, *rest, *self._report.notes):
            self._terminal.print(f"  {line}")
        if plan.cases:
            self._terminal.print(UNITS, "dim")

    def row(self, case: Case, figures: dict[str, list[RankSummary]]) -> None:
        verified = self._report.settings["check"]
        results = {how: CaseResult.of(case, how, ranks, verified) for how, ranks in figures.items()}
        last, self._last = self._last, case
        if last is None or last.series != case.series or last.size_bytes >= case.size_bytes:
            self._heading(case, list(results))
        line = _line(format_size(case.size_bytes), [cells(result) for result in results.values()])
        if CHECKED in results and results[CHECKED].iterations:
            line += f" {format_number(results[CHECKED].median_us / results[PLAIN].median_us):>7}x"
        bad = any(result.wrong or result.corruption_errors for result in results.values())
        self._terminal.print(line, "bold red" if bad else "")

    def remark(self, line: str) -> None:
        self._terminal.print(line, "red")

    def footer(self) -> None:
        report = self._report
        for line in ("", *pair_lines(report.pairs), *verdict_lines(report)):
            verdict = line.startswith(report.status.upper())
            self._terminal.print(line, _STYLES.get(report.status, "bold yellow") if verdict else "")

    def _heading(self, case: Case, variants: list[str]) -> None:
        width = sum(_WIDTHS) + len(_WIDTHS) - 1
        self._terminal.print()
        self._terminal.print(case.series, "bold")
        spans = "".join(f"  {f' {variant} ':-^{width}}" for variant in variants)
        self._terminal.print(" " * 10 + spans + (" checked/" if CHECKED in variants else ""), "dim")
        names = _line("size", [COLUMNS] * len(variants))
        self._terminal.print(names + ("    plain" if CHECKED in variants else ""), "dim")


def cells(result: CaseResult) -> tuple[str, ...]:
    numbers = (result.median_us, result.p99_us, result.worst_us, result.algbw_gbs, result.busbw_gbs)
    wrong = "-" if result.wrong is None else str(result.wrong)
    return (*map(format_number, numbers), "caught" if result.corruption_errors else wrong)


def verdict_lines(report: BenchReport) -> list[str]:
    findings = [f"  {line}" for found in report.findings for line in found.message.splitlines()]
    return [f"{report.status.upper()}: {report.headline()}", *findings]


def pair_lines(pairs: Pairs | None) -> list[str]:
    if pairs is None or not pairs.links:
        return []
    lines = [pair_summary(pairs)]
    if len(pairs.ends) <= _LARGEST_MATRIX:
        names = [end.name for end in pairs.ends]
        grid = [[name, *["-"] * len(names)] for name in names]
        for link in pairs.links:
            grid[link.sender][1 + link.receiver] = link_label(link)
        grid.insert(0, ["from \\ to", *names])
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines += ["  " + "  ".join(map(str.rjust, row, widths)) for row in grid]
    return [*lines, ""]


def pair_summary(pairs: Pairs) -> str:
    speeds = [link.bandwidth_gbs for link in pairs.links]
    return (
        f"Pairs of {pairs.between}, {count_of(pairs.lanes, 'transfer')} of "
        f"{format_size(pairs.size_bytes)} at a time: {format_number(min(speeds))} to "
        f"{format_number(max(speeds))} GB/s, median {format_number(pairs.median_gbs())}"
    )


def link_label(link: PairLink) -> str:
    return format_number(link.bandwidth_gbs) + " slow" * link.slow + " WRONG" * bool(link.wrong)


def _line(size: str, groups: list[tuple[str, ...]]) -> str:
    return f"{size:>10}" + "".join("  " + " ".join(map(str.rjust, g, _WIDTHS)) for g in groups)
