"""Jobs that work on one host and hang on two."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import netns
from cli.doctor.harness import check, member, rank_variables, verdicts, words
from commcheck._cli.doctor.interfaces import nccl_addresses, nccl_matches
from commcheck._cli.doctor.rendezvous.exchange import unseal
from commcheck.testing._linux import enter_namespaces
from commcheck.testing._store import serve_on

NO_IFNAME = ["env", "--unset=GLOO_SOCKET_IFNAME"]


def store_on(host):
    """Served by this process, which spares rank 0 the import of torch."""

    def serve():
        enter_namespaces(host.pid, "net")  # this thread alone
        return serve_on(socket.create_server((host.address, 29500)))

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(serve).result()


def start_job(doctor, hosts, *arguments, wrap=lambda rank: [], real_torch=False):
    """One rank a host."""
    _store = None if real_torch else store_on(hosts[0])
    processes = [
        doctor(
            *arguments,
            prefix=[*host.prefix, *wrap(rank)],
            **rank_variables(rank, len(hosts), 29500, hosts[0].address),
            **({"torch": None} if real_torch else {"TORCHELASTIC_USE_AGENT_STORE": "True"}),
        )
        for rank, host in enumerate(hosts)
    ]
    leader, *others = [process.result() for process in processes]
    assert [(other.status, other.stdout) for other in others] == [(leader.status, "")] * len(others)
    return leader


def test_two_healthy_hosts(doctor, tmp_path):
    with netns.Network(2) as net:
        result = start_job(
            doctor, net.hosts, "--dir", tmp_path, wrap=lambda _: NO_IFNAME, real_torch=True
        )
    assert result.report["findings"] == []
    assert result.report["collectives"] == "passed"
    assert [host["name"] for host in result.report["hosts"]] == ["host0", "host1"]


def test_three_hosts_each_with_its_own_fault(doctor, tmp_path):
    shared = tmp_path / "shared"
    shared.mkdir()
    with netns.Network(3) as net:
        a, b, c = net.hosts
        net.partition(b, c)
        c.mount_tmpfs(shared)
        b.run("ip", "link", "add", "eth1", "up", "type", "veth", "peer", "name", "eth2")
        b.run("ip", "link", "set", "eth2", "up")
        b.run("ip", "address", "add", f"{netns.SUBNET}.77/24", "dev", "eth1", "metric", "100")
        extra = {1: ["NCCL_ALGO=Tree", "NCCL_AUTH_TOKEN=abc"]}
        result = start_job(
            doctor, net.hosts, "--dir", shared, wrap=lambda rank: ["env", *extra.get(rank, [])]
        )
    pairs = [line.split(" (")[0] for line in result.one("network.link")["evidence"]]
    assert sorted(pairs) == ["host1 -> host2", "host2 -> host1"]
    assert result.one("network.shared-subnet")["hosts"] == [b.hostname]
    assert result.one("dir.not-shared")["hosts"] == [c.hostname]
    assert [finding["evidence"] for finding in result.all("hosts.setting")] == [
        [f"not set: ranks 0, 2 on {a.hostname}, {c.hostname}", f"{value}: rank 1 on host1"]
        for value in ("Tree", "(hidden)")
    ]
    assert list(shared.iterdir()) == []


def test_a_loopback_name_and_a_host_on_ipv6(doctor):
    with netns.Network(2) as net:
        a, b = net.hosts
        a.run("sh", "-c", "echo 127.0.1.1 host0 > /etc/hosts")
        b.run("ip", "address", "add", "fd00:213::2/64", "dev", "eth0", "nodad")
        b.run("sh", "-c", "echo fd00:213::2 host1 > /etc/hosts")
        result = start_job(doctor, net.hosts, wrap=lambda _: NO_IFNAME)
    finding = result.one("network.loopback")
    assert (finding["severity"], finding["hosts"]) == ("failure", ["host0"])
    assert "resolves to loopback (127.0.1.1)" in finding["message"]
    assert "IPv6: rank 1 on host1" in words(result.one("network.mixed-families"))


def test_findings_that_change_on_the_way_name_their_rank(doctor, agent_store, tmp_path):
    store, agent = agent_store
    gated = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nraise ImportError"
    leader = doctor(torch=gated, **rank_variables(0, 2, **agent))
    follower = doctor(**rank_variables(1, 2, **agent))
    prefix = f"commcheck/doctor/1/{store.get('commcheck/doctor/1/leader').decode()}"
    key = f"{prefix}/facts/{unseal(store.get(f'{prefix}/roster'), 'roster')['ids'][1]}"
    posted = bytearray(store.get(key))
    posted[len(posted) // 2] ^= 1
    store.set(key, bytes(posted))
    store.get(key)  # `set` is not acknowledged
    (tmp_path / "go").touch()
    assert leader.result().one("network.corruption")["ranks"] == [1]
    assert follower.result().status == 1


def test_wrong_data_in_the_final_run_points_to_the_pairs():
    how = "raised CorruptionError: bytes from rank 0 changed"
    fault = {"step": "a checked broadcast", "kind": "error", "how": how, "output": []}
    (finding,) = check(member(faults={"collectives": fault}))
    assert finding.check == "collectives.failed" and "commcheck-bench --pairs" in finding.fix


def test_each_library_has_its_own_syntax(doctor):
    def start(host, pattern):
        names = [f"{library}_SOCKET_IFNAME={pattern}" for library in ("GLOO", "NCCL")]
        return doctor(prefix=[*host.prefix, *names])

    def problems(process):
        return {name for name in process.result().problems() if name.startswith("network")}

    with netns.Network(1) as net:
        (host,) = net.hosts
        host.run("ip", "link", "add", "ib0", "type", "veth", "peer", "name", "ib1")
        host.run("ip", "address", "add", "10.214.0.1/24", "dev", "ib0")
        prefix, down = start(host, "eth"), start(host, "ib0")
        assert problems(prefix) == {"network.gloo-ifname"}
        assert problems(down) == {"network.gloo-ifname", "network.nccl-ifname"}


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [
        ("eth", ["eth1", "eth10"]),
        ("=eth1", ["eth1"]),
        ("=eth", []),
        ("ib,lo", ["lo", "ib0"]),
        ("ib, lo", ["ib0"]),
        ("^lo,eth", ["ib0"]),
        ("^=eth1,lo", ["eth10", "ib0"]),
        ("ib0:1,", ["ib0"]),
    ],
)
def test_nccl_patterns(pattern, matches):
    assert [n for n in ("lo", "eth1", "eth10", "ib0") if nccl_matches(pattern, n)] == matches


def test_a_loopback_name_matters_only_across_hosts():
    entry = {"interface": "eth0", "address": "10.0.0.1", "prefix": 24, "up": True, "arp_tuned": 0}
    network = {"addresses": [entry], "host_address": "127.0.1.1", "host_resolves_to": ["127.0.1.1"]}

    def job(*hosts, **options):
        ranks = [member(r, len(hosts), host, network=network) for r, host in enumerate(hosts)]
        return verdicts(check(*ranks, **options))

    assert job("a", "a") == []
    assert job("a") == [("network.loopback", "note")]
    assert job("a", "b") == [("network.loopback", "failure")]
    assert job("a", "b", backend="nccl") == [("network.loopback", "warning")]


@pytest.mark.parametrize(
    ("comm_id", "chosen"),
    [
        ("10.1.0.9:1234", "10.1.0.1"),
        ("[fd00::9]:1234", "fd00::1"),
        ("10.2.0.9:1234", None),
        ("", None),
    ],
)
def test_nccl_comm_id_chooses_by_subnet(comm_id, chosen):
    own = [("ib0", "10.0.0.1", 24), ("eth0", "10.1.0.1", 24), ("eth0", "fd00::1", 64)]
    addresses = [
        {"interface": name, "address": address, "prefix": prefix, "up": True, "arp_tuned": False}
        for name, address, prefix in own
    ]
    environ = {"NCCL_COMM_ID": comm_id, "NCCL_SOCKET_IFNAME": "ib"}
    facts = member(environ=environ, network={"addresses": addresses})
    assert nccl_addresses(facts) == ([chosen] if chosen else [])
    expected = [] if chosen else [("network.nccl-comm-id", "failure")]
    assert verdicts(check(facts, backend="nccl")) == expected


def test_nccl_conf_fills_in_what_is_not_exported(tmp_path):
    (tmp_path / ".nccl.conf").write_bytes(
        b"#NCCL_DEBUG=INFO\nNCCL_ALGO=Tree\r\nNCCL_ALGO=Ring\nNCCL_PROTO=LL\nNCCL_TOKEN=abc\n\xff"
    )
    (other := tmp_path / "other.conf").write_text("NCCL_ALGO=NVLS")
    environ = {"HOME": tmp_path, "NCCL_PROTO": "Simple"}
    settings = member(environ=environ)["settings"]
    names = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_TOKEN")
    assert [settings[name] for name in names] == ["Tree", "Simple", "(hidden)"]
    assert "#NCCL_DEBUG" not in settings
    assert member(environ=environ | {"NCCL_CONF_FILE": other})["settings"]["NCCL_ALGO"] == "NVLS"


def test_a_doctor_checks_nccl_conf_and_looks_up_its_host(doctor, tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_SOCKET_IFNAME=absent\nNCCL_COMM_ID=localhost:1\n")
    result = doctor("--backend", "nccl", HOME=tmp_path).result()
    assert "=absent matches no interface" in result.one("network.nccl-ifname")["message"]
    assert "NCCL_COMM_ID=localhost:1 selects loopback" in str(result.all("network.loopback"))
    assert not result.all("network.nccl-comm-id")


def test_a_firewall_that_only_stops_commchecks_own_links(doctor):
    with netns.Network(2) as net:
        for number, host in enumerate(net.hosts, 1):  # Gloo gets a network of its own
            host.run("ip", "address", "add", f"10.214.0.{number}/24", "dev", "eth0")
            host.run("sh", "-c", f"echo 10.214.0.{number} {host.hostname} > /etc/hosts")
        chain = "chain input { type filter hook input priority 0; %s; }"
        rule = f"ip daddr {net.hosts[1].address} tcp flags == syn reject with tcp reset"
        net.hosts[1].run("nft", "-f", "-", input=f"table ip wall {{ {chain % rule}; }}\n")
        result = start_job(doctor, net.hosts, wrap=lambda _: NO_IFNAME)
    finding = result.one("network.commcheck-link")
    assert finding["severity"] == "warning" and not result.all("network.link")
    assert [line.split(":")[0] for line in finding["evidence"]] == ["host0 -> host1 (10.213.0.2)"]
