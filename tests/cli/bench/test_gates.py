from pathlib import Path

import pytest

from commcheck._cli.bench.latencies import RankSummary
from commcheck._cli.bench.plan import Case
from commcheck._cli.bench.report import gates
from commcheck._cli.bench.report.baseline import Baseline
from commcheck._cli.bench.results import BenchJob, BenchReport, CaseResult, End, PairLink, Pairs

CASES = [Case("broadcast", "float", None, 0, 1 << n, 1 << n - 2) for n in (3, 6, 9, 12, 21, 24)]
BASELINE = Baseline(Path(), 2, "gloo", {(case, "plain"): 100 for case in CASES}, 1 << 20, 10.0)


def report(microseconds=(100,) * 6, link_gbs=10.0):
    ends = [End(name, name, [rank]) for rank, name in enumerate("ab")]
    pairs = Pairs("hosts", ends, 1 << 20, 1, links=[PairLink(0, 1, 10.0), PairLink(1, 0, link_gbs)])
    results = {
        (case, "plain"): CaseResult.of(case, "plain", [RankSummary(9, *[time] * 5, 0, 0)] * 2, True)
        for case, time in zip(CASES, microseconds, strict=True)
    }
    return BenchReport("", BenchJob("", "gloo", None, {}, []), {}, [], pairs, results)


@pytest.mark.parametrize(
    ("run", "causes"),
    [
        (report([100, 250, 100, 100, 120, 120]), []),
        (report([100, 100, 100, 100, 150, 150]), ["from 1 MiB up: 67%"]),
        (report([200, 200, 200, 200, 50, 50]), ["below 1 MiB: 50%"]),
        (report(link_gbs=7.0), ["the slowest is b -> a"]),
    ],
)
def test_the_baseline_gate_forgives_one_noisy_size_but_no_real_loss(run, causes):
    found = gates.below_baseline(run, BASELINE, tolerance=0.25)
    assert all(cause in finding.message for cause, finding in zip(causes, found, strict=True))


def test_min_busbw_looks_at_the_peak_and_at_every_pair():
    assert gates.below_bandwidth(report(), 10) == []
    assert len(gates.below_bandwidth(report(), 167)) == 1  # 16 MiB in 100 us is 167.8 GB/s
    assert len(gates.below_bandwidth(report(), 168)) == 2
