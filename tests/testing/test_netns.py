import os
import socket
import sys
import time

import pytest
import torch
import torch.distributed as dist

import netns


@pytest.fixture(scope="module")
def shared_network():
    odd = netns.HostSpec(shm_size="1m", shm_read_only=True, hostname="odd")
    with netns.Network([netns.HostSpec(), netns.HostSpec(), odd]) as network:
        yield network


@pytest.fixture
def net(shared_network):
    yield shared_network
    shared_network.heal()


def reaches(host, other):
    """A closed port answers at once, unless packets are dropped."""
    program = (
        "import socket; s = socket.socket(); s.settimeout(0.3); "
        f"print(s.connect_ex(('{other.address}', 9)) == 111)"
    )
    return host.run(sys.executable, "-S", "-c", program).strip() == "True"


def broadcast_ones(times):
    sums = []
    for _ in range(times):
        tensor = torch.ones(4096) if dist.get_rank() == 0 else torch.zeros(4096)
        dist.broadcast(tensor, 0)
        dist.barrier()
        sums.append(tensor.sum().item())
    return sums


@pytest.mark.parametrize("store", ["agent", "rank0"])
def test_ranks_live_on_separate_hosts(net, store):
    def look(rank):
        shm = os.statvfs("/dev/shm")
        size, read_only = shm.f_blocks * shm.f_frsize >> 20, bool(shm.f_flag & os.ST_RDONLY)
        return socket.gethostname(), size, read_only, os.getcwd(), broadcast_ones(1)

    assert net.run(look, store=store) == [
        ("host0", 256, False, os.getcwd(), [4096]),
        ("host1", 256, False, os.getcwd(), [4096]),
        ("odd", 1, True, os.getcwd(), [4096]),
    ]


def test_a_host_keeps_its_mounts_to_itself(net, tmp_path):
    a, b, _ = net.hosts
    a.mount_tmpfs(tmp_path)
    a.run("touch", tmp_path / "mine", "/dev/shm/mine")
    assert b.run("ls", "/dev/shm") == b.run("ls", tmp_path) == ""
    assert not list(tmp_path.iterdir())


def test_partition(net):
    a, b, c = net.hosts
    net.partition(a, b)
    assert [reaches(a, b), reaches(a, c)] == [False, True]
    net.partition(c)
    assert [reaches(a, c), reaches(c, net.switch)] == [False, False]
    net.heal()
    assert reaches(a, b)


def test_hosts_that_looked_for_each_other_in_a_partition_connect_right_after_it():
    with netns.Network(2) as net:
        a, b = net.hosts
        net.partition(a, b)
        assert not reaches(a, b)
        net.heal()
        assert reaches(a, b)


@pytest.mark.parametrize("always", [False, True])
def test_a_rank_flips_a_bit_on_one_link(net, always):
    before = net.flips()

    def run(rank):
        if rank == 0:
            net.flip_bit(*net.hosts[:2], always=always)
        return broadcast_ones(2)

    results = net.run(run)
    assert results[0] == results[2] == [4096, 4096]
    assert [total > 4096 for total in results[1]] == [True, always]
    assert net.flips() - before == (sum(results[1]) - 2 * 4096) / 0.5


def test_throttle(net):
    net.throttle(net.hosts[1], megabits=8)

    def run(rank):
        start = time.monotonic()
        dist.broadcast(torch.zeros(300_000, dtype=torch.uint8), 0)
        return start, time.monotonic()

    times = net.run(run)
    assert times[1][1] - times[0][0] > 0.25


def test_nothing_is_left_and_the_machine_is_unchanged():
    before = socket.if_nameindex(), socket.gethostname(), os.stat("/dev/shm").st_dev
    with netns.Network(1) as net:
        assert (socket.if_nameindex(), socket.gethostname(), os.stat("/dev/shm").st_dev) == before
    assert not any(os.path.exists(f"/proc/{host.pid}") for host in [net.switch, *net.hosts])
