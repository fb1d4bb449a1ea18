"""A share of the seeds of bench/late_arrivals.py."""

import pytest

from comm.late_arrivals import run


@pytest.mark.parametrize("hosts", [1, 2])
def test_no_split_verdict_and_no_innocent_rank(hosts):
    failed, split, innocent = run(range(5 * hosts, 5 * hosts + 5), hosts)
    assert failed and not split and not innocent
