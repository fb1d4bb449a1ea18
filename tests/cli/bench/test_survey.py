"""The judgement of --pairs, on simulated clusters too large to start."""

import itertools
import random

import pytest

from commcheck._cli.bench.measure.survey import Receipt, Survey, rounds
from commcheck._cli.bench.report.blame import blame
from commcheck._cli.bench.results import Member, Pairs


def monitor(hosts, milliseconds=lambda pair: 1, wrong=lambda pair: 0):
    survey = Survey([Member(rank, f"h{rank}", 1, "cpu", "") for rank in range(hosts)], 10**6, 0.5)
    for transfers in survey.transfers():
        receipts = [None] * hosts
        for *pair, repeats in transfers:
            fastest = min(milliseconds(pair) for _ in range(repeats))
            receipts[pair[1]] = Receipt(fastest / 1000, wrong(pair))
        survey.record(receipts)
    return [(finding.kind, *finding.hosts) for finding in blame(survey.pairs)]


@pytest.mark.parametrize("ends", [2, 3, 4, 7, 16, 33])
def test_rounds_cover_each_pair_once_and_book_nobody_twice(ends):
    schedule = rounds(ends)
    assert len(schedule) <= ends
    met = sorted(tuple(sorted(pair)) for pairs in schedule for pair in pairs)
    assert met == list(itertools.combinations(range(ends), 2))
    assert all(len(set(itertools.chain(*pairs))) == 2 * len(pairs) for pairs in schedule)


@pytest.mark.parametrize("hosts", [3, 4, 5, 32])
def test_a_host_is_told_from_a_link(hosts):
    assert monitor(hosts, lambda pair: 5 if 1 in pair else 1) == [("slow_host", "h1")]
    assert monitor(hosts, lambda pair: 5 if pair[0] == 1 else 1) == [("slow_host", "h1")]
    assert monitor(hosts, lambda pair: 5 if {*pair} == {0, 2} else 1) == [("slow_link", "h0", "h2")]
    assert monitor(hosts, wrong=lambda pair: pair[1] == 2) == [("corrupting_host", "h2")]
    assert monitor(hosts, wrong=lambda pair: pair == [2, 0]) == [("corrupting_link", "h0", "h2")]


@pytest.mark.parametrize("hosts", [5, 6, 16])
def test_two_slow_hosts(hosts):
    found = monitor(hosts, lambda pair: 5 if {1, 3} & {*pair} else 1)
    assert found == [("slow_host", "h1"), ("slow_host", "h3")]


def test_two_hosts_can_only_show_a_link():
    assert monitor(2, lambda pair: 5 if pair[0] else 1) == [("slow_link", "h0", "h1")]


@pytest.mark.parametrize("seed", range(5))
def test_noise_blames_nobody(seed):
    noise = random.Random(seed)
    assert monitor(24, lambda pair: noise.choice([1, 1.2, 1.5, 4, 20])) == []


def test_load_that_arrives_during_the_run_blames_nobody():
    transfers = itertools.count()
    assert monitor(4, lambda pair: 1 if next(transfers) < 20 else 4) == []


def test_the_progress_bar_counts_the_rounds_of_the_schedule():
    for ends in range(2, 9):
        assert Pairs("hosts", [None] * ends, 1, 1).rounds == 2 * len(rounds(ends))
