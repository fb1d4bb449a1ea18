"""The test data, and the statistics."""

import functools
import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from commcheck._cli.bench.catalog import DATATYPES
from commcheck._cli.bench.latencies import Latencies
from commcheck._cli.bench.measure import patterns

CPU = torch.device("cpu")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@seeded
@given(st.integers(1, 200_000), st.integers(0, 1023), st.integers(0, 10**9))
def test_data_differs_by_rank_position_and_iteration(count, rank, iteration):
    pattern = patterns.for_moving(DATATYPES["float"], 1025, CPU)
    data = pattern.fill(torch.empty(count), iteration, rank)
    assert pattern.count_wrong(data, iteration, rank) == 0
    assert pattern.count_wrong(data, iteration, rank + 1) > 0.99 * count
    assert pattern.count_wrong(data, iteration + 1, rank) > 0.99 * count
    for shift in (1, 65536):
        assert pattern.count_wrong(data, iteration, rank, shift) > 0.99 * count


@pytest.mark.parametrize("name", ["int8", "bfloat16", "half", "float"])
@pytest.mark.parametrize(("op", "combine"), [("sum", torch.add), ("prod", torch.mul)])
def test_300_ranks_reduce_exactly_in_the_type_itself(name, op, combine, monkeypatch):
    monkeypatch.setattr(patterns, "PERIOD", 1021)
    datatype, ranks = DATATYPES[name], 300
    parts = [patterns.contribution(datatype, op, rank, ranks) for rank in range(ranks)]
    parts = [torch.from_numpy(part).to(getattr(torch, datatype.torch_name)) for part in parts]
    _, expected = patterns.for_reducing(datatype, op, 0, ranks, CPU)
    assert expected.count_wrong(functools.reduce(combine, reversed(parts)), 0) == 0
    assert expected.count_wrong(functools.reduce(combine, parts[1:]), 0) > 0


@seeded
@given(st.lists(st.floats(0.1, 1e7), min_size=1, max_size=300))
def test_merged_tallies_agree_with_sorting(times):
    latencies, other = Latencies(), Latencies()
    latencies.add_times(times[::2])
    other.add_times(times[1::2])
    latencies.merge(other)
    summary = latencies.summary()
    p99 = sorted(times)[math.ceil(len(times) * 99 / 100) - 1]
    expected = (statistics.median(times), p99, max(times), statistics.fmean(times))
    assert (summary.median, summary.p99, summary.worst, summary.mean) == pytest.approx(
        expected, 1e-3
    )
