"""A share of the seeds of bench/late_arrivals.py."""

import pytest

from comm.late_arrivals import run
from strikes import UNHURRIED


@pytest.mark.parametrize("hosts", [1, 2])
def test_no_split_verdict_and_no_innocent_rank(hosts):
    timings = UNHURRIED | {"least_round": 20, "overtime": 20}
    failed, split, innocent = run(range(5 * hosts, 5 * hosts + 5), hosts, timings)
    assert failed and not split and not innocent
