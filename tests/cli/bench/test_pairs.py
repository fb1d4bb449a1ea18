"""--pairs on hosts made of network namespaces."""

import pytest

import netns
from commcheck._cli.bench.measure import survey

PAIRS = "--pairs --collective none -e 1M"


@pytest.fixture
def network():
    with netns.Network(4) as network:
        yield network


def corrupt(network, sender, receiver):
    """Flips a bit in every packet large enough to be payload. The test data has no fixed word."""
    route = f"iifname {sender.port} oifname {receiver.port}"
    rule = f"{route} ip protocol tcp meta length > 1400 @ih,8000,32 set @ih,8000,32 ^ 1"
    network._add_rules(f"forward {rule}")


def retest_briefly(rank):
    survey._RETEST_SECONDS = 0.08  # one transfer on a slow link, four on the others


def test_a_healthy_cluster_is_not_blamed(bench, network):
    for host in network.hosts:  # the links set the pace, not this machine's other work
        network.throttle(host, megabits=300)
    run = bench(PAIRS, ranks=4, network=network)
    assert run.statuses == [0] * 4, run.output
    assert "4 ranks on 4 hosts" in run.output
    assert len(run.report["pairs"]["links"]) == 12


def test_a_throttled_host_and_a_corrupting_link_are_told_apart(bench, network):
    hosts = network.hosts
    for host in hosts:
        network.throttle(host, megabits=100 if host is hosts[2] else 500)
    corrupt(network, hosts[1], hosts[3])
    run = bench(PAIRS, ranks=4, network=network, prepare=retest_briefly)
    assert run.statuses == [1] * 4, run.output
    assert run.blamed() == [("corrupting_link", [1, 3]), ("slow_host", [2])]
    assert "corrupting link host1 -> host3" in run.output
    assert "slow host host2" in run.output


def test_a_corrupting_host_of_two_ranks_is_named(bench):
    with netns.Network([netns.HostSpec(hostname="twin")] * 3) as network:
        for other in network.hosts[:2]:
            corrupt(network, network.hosts[2], other)
        run = bench(f"{PAIRS} --slow-below 0.0001", ranks=6, network=network)
    assert run.blamed() == [("corrupting_host", [4, 5])], run.output
    assert run.report["findings"][0]["hosts"] == ["twin#3"]


def test_checked_calls_catch_what_plain_ones_let_through(bench):
    with netns.Network(2) as network:
        corrupt(network, *network.hosts)
        run = bench("--collective broadcast -b 1M -e 4M -f 2 -n 2", network=network)
    assert run.statuses == [1, 1], run.output
    plain, checked = run.report["results"][:2]
    assert plain["wrong"] > 0 and plain["wrong_ranks"] == [1]
    assert checked["wrong"] == 0 and checked["corruption_errors"] > 0
    assert {kind for kind, _ in run.blamed()} == {"wrong_data"}
