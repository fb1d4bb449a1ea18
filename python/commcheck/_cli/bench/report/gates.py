"""Turns results into findings. Pure."""

import statistics
from collections import defaultdict

from commcheck._base import name_ranks
from commcheck._cli.bench.findings import GATE, WRONG_DATA, BenchFinding
from commcheck._cli.bench.plan import MIB, PLAIN
from commcheck._cli.bench.report.baseline import Baseline
from commcheck._cli.bench.report.blame import blame
from commcheck._cli.bench.results import BenchReport, Pairs
from commcheck._cli.numbers import count_of, format_number, format_size


def faults(report: BenchReport) -> list[BenchFinding]:
    """What is wrong whichever gates are set. The pairs come first: they say what to drain."""
    found = blame(report.pairs) if report.pairs else []
    for series, results in report.by_series().items():
        if bad := [result for result in results if result.wrong]:
            ranks = sorted({rank for result in bad for rank in result.wrong_ranks})
            hosts = list(dict.fromkeys(report.job.members[rank].host for rank in ranks))
            message = (
                f"{series}: {count_of(sum(result.wrong or 0 for result in bad), 'wrong element')} "
                f"arrived at {name_ranks(ranks)}, first at {format_size(bad[0].case.size_bytes)}"
            )
            found.append(BenchFinding(WRONG_DATA, message, ranks, hosts))
        if caught := sum(result.corruption_errors for result in results):
            message = f"{series}: {count_of(caught, 'checked call')} raised CorruptionError"
            found.append(BenchFinding(WRONG_DATA, message))
    return found


def below_bandwidth(report: BenchReport, least: float) -> list[BenchFinding]:
    found = []
    for series, results in report.by_series().items():
        plain = [result for result in results if result.variant == PLAIN]
        peak = max(plain, key=lambda result: result.busbw_gbs)
        if peak.case.collective != "barrier" and peak.busbw_gbs < least:
            message = (
                f"{series}: the peak bus bandwidth, {format_number(peak.busbw_gbs)} GB/s at "
                f"{format_size(peak.case.size_bytes)}, is below --min-busbw {least:g}"
            )
            found.append(BenchFinding(GATE, message))
    return found + _links_below(report.pairs, least, f"--min-busbw {least:g}")


def below_baseline(report: BenchReport, baseline: Baseline, tolerance: float) -> list[BenchFinding]:
    """A real loss slows nearly every call of many sizes; noise slows some calls of some.

    So the baseline's median is set against this run's lower quartile, and sizes are pooled: those
    bound by latency, and the rest.
    """
    speeds = defaultdict(list)
    for (case, variant), result in report.results.items():
        if (case, variant) in baseline.median_us and result.iterations:
            sizes = "below 1 MiB" if case.size_bytes < MIB else "from 1 MiB up"
            speed = baseline.median_us[case, variant] / result.p25_us
            speeds[f"{variant} {case.series} {sizes}"].append(speed)
    found = [
        BenchFinding(
            GATE, f"{name}: {speed:.0%} of the baseline's speed; {1 - tolerance:.0%} is needed"
        )
        for name, pooled in speeds.items()
        if (speed := statistics.geometric_mean(pooled)) < 1 - tolerance
    ]
    if baseline.pair_gbs and report.pairs and report.pairs.size_bytes == baseline.pair_bytes:
        limit = f"{1 - tolerance:.0%} of the baseline's {format_number(baseline.pair_gbs)} GB/s"
        found += _links_below(report.pairs, baseline.pair_gbs * (1 - tolerance), limit)
    return found


def _links_below(pairs: Pairs | None, least: float, limit: str) -> list[BenchFinding]:
    if not pairs or not (below := [link for link in pairs.links if link.bandwidth_gbs < least]):
        return []
    worst = min(below, key=lambda link: link.bandwidth_gbs)
    message = (
        f"pairs: {len(below)} of {len(pairs.links)} links are below {limit}; the slowest is "
        f"{pairs.ends[worst.sender].name} -> {pairs.ends[worst.receiver].name} at "
        f"{format_number(worst.bandwidth_gbs)} GB/s"
    )
    return [BenchFinding(GATE, message)]
