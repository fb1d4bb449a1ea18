"""Links between hosts: their set-up, their faults, and the way back to the store."""

import contextlib
import os
import random
import socket

import numpy as np
import psutil
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import commcheck
import features
import netns
import strikes
from commcheck import MissingRankError, safe_all_gather, safe_barrier, safe_broadcast
from commcheck._buffers import host_digests
from commcheck._comm import communicator_of, describe_route
from commcheck._native.links import Flow, Tree, TreeRounds
from commcheck._rounds import Topology, bootstrap, topology, wiring
from commcheck._store import Connection, is_gloos_network
from commcheck._transport import GlooTransport
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict
from waiting import Flags, has_ended, is_stopped, wait_for

LINKS, STORE = "links and backend", "store and backend"


def exchange(rank):
    size = dist.get_world_size()
    for root in range(size):
        assert (safe_broadcast(np.full(5000, rank), root) == root).all()
    for length in (1, 5000):
        gathered = safe_all_gather(np.full(length, rank))
        assert [set(each) for each in gathered] == [{each} for each in range(size)]
    assert commcheck.safe_broadcast_str(str(rank), size - 1) == str(size - 1)
    return describe_route()


def own_sockets(status):
    return {each.laddr for each in psutil.Process().net_connections() if each.status == status}


def count_requests():
    keys, request = [], Connection._request

    def counted(store, name, key, *arguments):
        keys.append(str(key))
        return request(store, name, key, *arguments)

    Connection._request = counted
    return keys


@pytest.mark.parametrize(("size", "hosts", "mesh"), [(4, 2, 16), (6, 4, 0)])
def test_healthy_calls_use_neither_the_store_nor_gloo(size, hosts, mesh):
    def body(rank):
        topology.MOST_IN_MESH = bootstrap.MOST_IN_MESH = mesh
        topology.FAN_OUT = 2
        listening = own_sockets("LISTEN")
        safe_barrier()
        assert own_sockets("LISTEN") == listening
        keys = count_requests()
        commcheck._transport.routing.GlooTransport = None
        assert LINKS in exchange(rank)
        port = int(os.environ["MASTER_PORT"])
        to_store = [c for c in psutil.Process().net_connections() if c.raddr and c.raddr[1] == port]
        assert len(to_store) <= 3  # with torch's own
        used = [key for key in keys if "/calls" in key]
        error = attempt(safe_barrier, tag=int(rank == 1)).error
        assert error.ranks == (1,) and LINKS in exchange(rank)
        return used

    assert launch(body, size, hosts=hosts) == [[]] * size


@pytest.mark.parametrize("transport", ["TCP", "IBVERBS"])
def test_bulk_takes_the_links_only_on_gloos_network(transport):
    def body(rank):
        if rank == 1:
            os.environ["GLOO_DEVICE_TRANSPORT"] = transport
        used, run = [], GlooTransport.run
        GlooTransport.run = lambda self: used.append(self) or run(self)
        assert not safe_broadcast(np.full((16 << 20) + 1, rank, np.uint8)).any()
        assert not safe_broadcast(np.full((16 << 20) + 1, rank, np.uint8)).any()
        return len(used)

    assert launch(body, 2, hosts=2) == [2 * (transport != "TCP")] * 2


def test_gloos_network_is_that_of_the_hosts_name(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "10.1.0.7")
    assert is_gloos_network(["10.1.0.7"]) and not is_gloos_network(["10.2.0.7"])


@pytest.mark.parametrize("default", [b"bbr", b"reno"])
def test_links_leave_bbr_and_no_other_congestion_control(default):
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    with socket.socket() as link:
        try:
            link.setsockopt(*option, default)
        except OSError:
            pytest.skip("this kernel does not offer it")
        wiring._avoid_pacing(link)
        chosen = link.getsockopt(*option, 16).rstrip(b"\0")
    assert chosen in ([b"cubic", b"reno"] if default == b"bbr" else [default])


@pytest.mark.parametrize(
    ("name", "value"),
    [("COMMCHECK_LINKS", "0"), ("COMMCHECK_PORTS", "0"), ("GLOO_DEVICE_TRANSPORT", "TCP_TLS")],
)
def test_one_rank_can_forbid_links(name, value):
    def body(rank):
        if rank == 1:
            os.environ[name] = value
            socket.socket.listen = None
        return exchange(rank)

    assert launch(body, 2, hosts=2) == [STORE] * 2


def test_healthy_calls_outlast_the_store():
    def body(rank):
        safe_barrier()
        dist.barrier()
        if rank == 0:
            psutil.Process(int(os.environ["COMMCHECK_TEST_STORE_PID"])).kill()
        wait_for(lambda: communicator_of(None).watcher.client.ended)
        assert LINKS in exchange(rank)
        outcome = attempt(commcheck.safe_broadcast_str, "", rank)
        dist.barrier()
        return outcome

    assert "store" in one_verdict(launch(body, 3, hosts=2), MissingRankError, [])


def test_a_group_without_gloo_needs_no_gpu_for_middling_cpu_payloads():
    def body(rank):
        commcheck._torch.backend_names = lambda group: {"cuda": "nccl"}
        commcheck._torch.backend = None
        return exchange(rank)

    assert launch(body, 2, hosts=2) == [LINKS] * 2


def test_strangers_get_nothing_and_hold_up_nobody():
    def body(rank):
        listen, strangers = bootstrap.listen, []

        def listen_and_be_called(hosts):
            listeners = listen(hosts)
            for number in range(100):
                strangers.append(socket.create_connection(listeners[0].getsockname(), 30))
                strangers[-1].sendall(
                    [b"", b"\1", b"\0\1" + bytes(35), os.urandom(999)][number % 4]
                )
            return listeners

        bootstrap.listen = listen_and_be_called
        assert exchange(rank) == LINKS
        for stranger in strangers:
            with contextlib.suppress(ConnectionResetError):
                assert stranger.recv(1) == b""

    launch(body, 2, hosts=2, timings={"link_setup": 600})


def test_hosts_that_cannot_connect_take_the_store_and_say_so_once():
    with netns.Network(2) as net:

        def body(rank):
            dist.barrier()
            if rank == 0:
                net._add_rules("forward tcp flags syn drop")
            said = []
            commcheck._base.log.warn = said.append
            dist.barrier()
            assert STORE in exchange(rank)
            return said

        # The store's connections end at the switch, so they are not forwarded.
        said = net.run(body, 4, store_place=net.switch.place, timings={"link_setup": 0.3})
    (text,) = [text for texts in said for text in texts]
    assert "cannot connect to rank" in text and "no answer at 10.213.0.1 port" in text


def test_an_interface_that_leads_nowhere_and_one_with_only_ipv6():
    with netns.Network(2) as net:
        for number, host in enumerate(net.hosts, 1):
            host.run("ip", "link", "add", "island", "type", "bridge")
            host.run("ip", "address", "add", f"10.214.{number}.1/24", "dev", "island")
            host.run("ip", "link", "set", "island", "up")
        a, b = net.hosts
        a.run("ip", "link", "add", "six", "type", "veth", "peer", "name", "six", "netns", b.pid)
        for number, host in enumerate(net.hosts, 1):
            host.run("ip", "address", "add", f"fd00:213::{number}/64", "dev", "six", "nodad")
            host.run("ip", "link", "set", "six", "up")

        def body(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "island,six"
            assert exchange(rank) == LINKS
            return communicator_of(None).rounds.peers[1 - rank].getpeername()[0]

        assert net.run(body, timings={"link_setup": 30}) == ["fd00:213::2", "fd00:213::1"]


@pytest.mark.parametrize("sender", [0, 1])
def test_a_bit_flipped_in_a_round_does_not_reach_the_program(sender):
    with netns.Network(2) as net:

        def body(rank):
            said = []
            commcheck._base.log.warn = said.append
            assert commcheck.safe_broadcast_str("a" * 900 * (rank == sender), sender) == "a" * 900
            assert exchange(rank) == STORE
            return said

        net.flip_bit(net.hosts[sender], net.hosts[1 - sender], word=b"aaaa")
        said = net.run(body, store_place=net.switch.place)
        assert net.flips() == 1
    assert said[sender] == [] and "bytes changed on a link" in said[1 - sender][0]


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["root", "inner", "leaf"])
@pytest.mark.parametrize("fault", ["killed", "frozen", "cut off"])
def test_any_host_of_the_tree_fails(fault, victim, tmp_path):
    flags, others = Flags(tmp_path), [rank for rank in range(3) if rank != victim]
    with netns.Network(3) as net:

        def body(rank):
            topology.FAN_OUT = 1
            process = strikes.processes()[victim]
            assert exchange(rank) == LINKS
            if rank == victim:
                flags.wait(others)
                if fault != "cut off":
                    strikes.strike(strikes.KILL if fault == "killed" else strikes.STOP)
                net.partition(net.hosts[victim])
                flags.set("cut")
                wait_for(lambda: False)
            strikes.flag_when_waiting(flags)
            strikes.time_out_when(
                lambda: flags.are_set(["cut"]) or is_stopped(process) or has_ended(process)
            )
            return attempt(safe_barrier)

        timings = strikes.UNHURRIED | {"answer": 1.0, "link_verdict": 0.1}
        results = net.run(body, store_place=net.switch.place, timings=timings, abandon=[victim])
    one_verdict([results[rank] for rank in others], MissingRankError, [victim])


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_rank_that_the_verdict_cannot_reach_finds_it_in_the_store(fault, tmp_path):
    """The records have passed the middle of a chain, and then the root comes."""
    flags = Flags(tmp_path)
    with netns.Network(3) as net:

        def body(rank):
            topology.FAN_OUT = 1
            middle = strikes.processes()[1]
            safe_barrier()
            if rank == 1:
                flags.wait([2])
            if rank == 0:
                flags.wait([1, 2])
                if fault == "frozen":
                    middle.suspend()
                    wait_for(lambda: is_stopped(middle))
                else:
                    net.partition(net.hosts[1], net.hosts[2])
            else:
                strikes.flag_when_waiting(flags)
            if rank == 2 and fault == "frozen":
                strikes.time_out_when(lambda: flags.are_set([0]))
            assert commcheck.safe_broadcast_str(str(rank)) == "0"
            flags.set(rank)
            if rank == 2:
                flags.set("found")
                middle.resume()
            flags.wait(["found"])  # the root is back in its program meanwhile
            assert commcheck.safe_broadcast_str(str(rank), 2) == "2"
            return describe_route()

        timings = strikes.UNHURRIED | {"link_verdict": 20, "link_patience": 0.5}
        assert net.run(body, store_place=net.switch.place, timings=timings) == [STORE] * 3


@features.needs_guard
def test_the_guards_hashes_take_the_links_and_then_the_store():
    def body(rank):
        from commcheck._guard.compare.exchange import HashExchange

        sent, send = [], HashExchange._send
        HashExchange._send = lambda self, *rest: (sent.append(rest), send(self, *rest))
        exchanges, start = [], HashExchange._work
        HashExchange._work = lambda self: (exchanges.append(self), start(self))
        commcheck.guard(strict=True)
        for _ in range(3):
            dist.barrier()
        assert sent == []
        dist.barrier()
        exchanges[0]._relay.close()
        for _ in range(3):
            dist.barrier()
        return len(sent)

    assert launch(body, 3, hosts=3, timings={"link_setup": 30})[2] > 0


@given(st.lists(st.integers(0, 6), min_size=2, max_size=40), st.data())
def test_the_tree_leads_from_each_rank_to_each_other(host_of, data):
    hosts = sorted([r for r, h in enumerate(host_of) if h == host] for host in set(host_of))
    tree = Topology(hosts, tree_only=True)
    links = {frozenset(pair) for purpose, *pair in tree.links() if purpose == topology.PAYLOADS}
    at, goal = data.draw(st.permutations(range(len(host_of))))[:2]
    while at != goal:
        links.remove(frozenset({at, at := tree.toward(at, goal)}))


def test_a_listener_on_loopback_calls_instead():
    offered = {0: [("127.0.1.1", 1)], 1: [("10.0.0.2", 2)], 2: [("10.0.0.3", 3)]}
    table = Topology([[0], [1], [2]], tree_only=True).needed(offered)
    assert [topology.listening_end(0, peer, table) for peer in (1, 2)] == [1, 2]


@given(st.lists(st.integers(0, 300_000), max_size=5), st.integers(0, 999))
def test_a_flow_passes_on_any_parts_with_their_digests(lengths, seed):
    sent = [np.random.default_rng(seed).integers(0, 256, n, np.uint8) for n in lengths]
    middle, last = [np.zeros_like(part) for part in sent], [np.zeros(sum(lengths), np.uint8)]
    with contextlib.ExitStack() as stack:
        a, b, c, d = (stack.enter_context(s).fileno() for _ in "12" for s in socket.socketpair())
        flows = [
            Flow([(*hop, 65536)]) for hop in [(-1, [a], sent), (b, [c], middle), (d, [], last)]
        ]
        while not all([flow.pump(0) for flow in flows]):  # noqa: C419
            pass
    assert last[0].tobytes() == b"".join(sent)
    assert [flow.digests() for flow in flows] == [[host_digests(sent, 65536)]] * 3


@pytest.mark.parametrize("seed", range(3))
def test_no_changed_bit_in_a_frame_gives_a_verdict(seed):
    near, far = socket.socketpair()
    child = TreeRounds(None, Tree(far.detach(), [], 1), [1])
    child.meet(1, b"signature", b"payload", b"", 1, False)
    frame = near.recv(999)
    near.close()
    for bit in [None, *random.Random(seed).sample(range(8 * len(frame)), 40)]:
        damaged = bytearray(frame)
        if bit is not None:
            damaged[bit // 8] ^= 1 << bit % 8
        near, far = socket.socketpair()
        with near:
            near.sendall(damaged)
            root = Tree(-1, [far.detach()], 1)
            payloads = TreeRounds(None, root, [0]).meet(1, b"signature", b"", b"", 1, False)
            assert (payloads, root.closed()) == (
                ([b"payload"], False) if bit is None else (None, True)
            )
