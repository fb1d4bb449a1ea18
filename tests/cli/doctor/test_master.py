"""What doctor says is at MASTER_ADDR:MASTER_PORT."""

import contextlib
import os
import socket
import threading

import pytest

import netns
from cli.doctor.harness import free_port, rank_variables, words
from commcheck._torch.stores import RawStoreClient


@pytest.fixture
def listener():
    servers = []

    def start(handle):
        server = socket.create_server(("127.0.0.1", 0))

        def serve():
            with contextlib.suppress(OSError):
                while handle:
                    with server.accept()[0] as connection, contextlib.suppress(OSError):
                        handle(connection)

        servers.append((server, threading.Thread(target=serve)))
        servers[-1][1].start()
        return server.getsockname()[1]

    yield start
    for server, thread in servers:
        server.shutdown(socket.SHUT_RDWR)
        thread.join()
        server.close()


def echo(connection):
    connection.sendall(connection.recv(100))


def test_each_thing_at_the_port_is_told_apart(doctor, listener, agent_store):
    store, agent = agent_store
    keys = store.num_keys()
    ports = {
        "refused": free_port(),
        "closes": listener(lambda connection: None),
        "silent": listener(None),
        "not-a-store": listener(echo),
        "other-store": agent["port"],
    }
    ranks = {
        s: doctor(expire_at="first attempt", **rank_variables(1, 2, port))
        for s, port in ports.items()
    }
    for state, process in ranks.items():
        result = process.result()
        assert result.status == 1
        assert not result.report["merged"]
        assert {name for name in result.problems() if "master" in name} == {f"master.{state}"}
        assert f"127.0.0.1:{ports[state]}" in words(result.one(f"master.{state}"))
    assert store.num_keys() == keys


@pytest.mark.parametrize("size", [1, 2])
def test_rank_0_names_who_holds_its_port(doctor, listener, size):
    result = doctor(**rank_variables(0, size, listener(echo))).result()
    assert result.problems() == {"master.port-taken", "torch.import"}
    assert f"(pid {os.getpid()})" in words(result.one("master.port-taken"))
    assert "not a c10d store" in words(result.one("master.port-taken"))


def test_faults_of_the_network(doctor):
    with netns.Network(2) as net:
        a, b = net.hosts
        net.partition(a)
        # A fixed neighbour entry, or the failed ARP would turn "dropped" into "no route".
        b.run("ip", "neigh", "add", a.address, "lladdr", "02:00:00:00:00:01", "dev", "eth0")
        b.run("ip", "route", "add", "unreachable", f"{netns.SUBNET}.99")
        addresses = {
            "unresolved": "no-such-host.invalid",
            "dropped": a.hostname,
            "unreachable": f"{netns.SUBNET}.99",
        }
        ranks = {
            state: doctor(
                expire_at="first attempt", prefix=b.prefix, **rank_variables(1, 2, 29500, address)
            )
            for state, address in addresses.items()
        }
        for state, process in ranks.items():
            finding = process.result().one(f"master.{state}")
            assert (finding["ranks"], finding["hosts"]) == ([1], [b.hostname])
            assert addresses[state] in finding["message"]


def test_our_client_and_torchs_agree(agent_store):
    store, agent = agent_store
    with socket.create_connection(("127.0.0.1", agent["port"]), 30) as connection:
        client = RawStoreClient(connection)
        assert client.get("key") is None
        client.set("key", b"a" * 100_000)
        client.append("key", b"b")
        assert client.get("key") == store.get("key") == b"a" * 100_000 + b"b"
