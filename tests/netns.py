"""Several hosts on one machine, for tests that need a real network between ranks.

    with netns.Network(2) as net:          # skips the test without root or the tools
        a, b = net.hosts
        net.run(fn, 4, timeout=30)         # ranks 0-1 on a, 2-3 on b; takes `launch`'s keywords
        subprocess.run([*b.prefix, "commcheck", "doctor"])
        net.partition(b)                   # or one link: net.partition(a, b)
        net.throttle(b, megabits=20)
        net.flip_bit(a, b)                 # once; or always=True. Send torch.ones(4096)
        assert net.flips() == 1
        net.heal()                         # undoes the three kinds of fault

Each host has its own network (`host.address` on eth0, no route out), /dev/shm and host name, and
an /etc/hosts that lists all of them. Other files are shared, unless `host.mount_tmpfs(path)` gives
it a disk of its own. For a host that differs, pass `HostSpec`s instead of a count:

    netns.Network([HostSpec(), HostSpec(shm_size="1m", shm_read_only=True, hostname="twin")])

A `Network` can be pickled, so a rank may call `net.partition(...)` at the moment it chooses. The
agent's store is on rank 0's host; `store_place=net.switch.place` spares it that host's faults.

The bridge lives in a namespace of its own, so the machine's network is never changed. Namespaces
have no names to collide: each is held by a process that ends when this one does, however it ends.
"""

import contextlib
import os
import shutil
import struct
import subprocess
from dataclasses import dataclass

import pytest

from commcheck.testing._job import Namespaces
from commcheck.testing._launch import launch

SUBNET = "10.213.0"
INTERFACE = "eth0"
FLOAT_ONE = struct.pack("<f", 1.0)

_TOOLS = ("ip", "tc", "nft", "unshare", "nsenter", "mount", "hostname")
_RULES = """
table bridge faults {
  counter flips {}
  chain forward { type filter hook forward priority 0; }
  chain input { type filter hook input priority 0; }
  chain output { type filter hook output priority 0; }
}
"""


@dataclass(frozen=True)
class HostSpec:
    shm_size: str = "256m"
    shm_read_only: bool = False
    hostname: str | None = None  # "host0", "host1" and so on if None


@dataclass(frozen=True)
class Host:
    pid: int
    address: str
    hostname: str
    port: str  # its link's name on the bridge

    @property
    def prefix(self):
        """Put this before a command to run it on the host, in the current directory."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--mount", "--uts"]
        return [*enter, "env", f"--chdir={os.getcwd()}", f"GLOO_SOCKET_IFNAME={INTERFACE}"]

    @property
    def place(self):
        return Namespaces(self.pid, self.address, INTERFACE)

    def run(self, *command, input=None):
        """Run a short command on the host, and return its output."""
        done = subprocess.run(
            [*self.prefix, *map(str, command)],
            input=input,
            capture_output=True,
            text=True,
            timeout=60,
        )
        if done.returncode:
            raise RuntimeError(f"{command} failed on {self.hostname}: {done.stderr}")
        return done.stdout

    def mount_tmpfs(self, path, options="rw"):
        """Cover a directory with an empty one that only this host sees."""
        self.run("mount", "--no-mtab", "-t", "tmpfs", "-o", options, "tmpfs", path)


class Network:
    def __init__(self, hosts=2):
        self._specs = [HostSpec()] * hosts if isinstance(hosts, int) else list(hosts)

    def __enter__(self):
        if os.geteuid() != 0:
            pytest.skip("network namespaces need root")
        if missing := [tool for tool in _TOOLS if not shutil.which(tool)]:
            pytest.skip(f"needs {', '.join(missing)} (iproute2, nftables, util-linux)")
        with contextlib.ExitStack() as self._holders:
            self.switch = Host(self._hold_namespaces(), f"{SUBNET}.254", "switch", INTERFACE)
            self.hosts = [
                Host(
                    self._hold_namespaces(),
                    f"{SUBNET}.{i + 1}",
                    spec.hostname or f"host{i}",
                    f"port{i}",
                )
                for i, spec in enumerate(self._specs)
            ]
            self._wire()
            self._holders = self._holders.pop_all()
        return self

    def __exit__(self, *exception):
        self._holders.close()

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "_holders"}

    def _hold_namespaces(self):
        unshare = ["unshare", "--net", "--mount", "--uts", "--propagation=private"]
        holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._holders.enter_context(holder)
        self._holders.callback(holder.kill)
        # Until it answers, its namespaces are still the machine's own.
        if (answer := holder.stdout.readline().strip()) != "ready":
            pytest.skip(f"cannot create namespaces: {answer}")
        return holder.pid

    def _wire(self):
        links = [f"link add {INTERFACE} type bridge"]
        for host in self.hosts:
            links.append(f"link add {host.port} type veth peer name {INTERFACE} netns {host.pid}")
            links.append(f"link set {host.port} master {INTERFACE} up")
        self.switch.run("ip", "-batch", "-", input="\n".join(links))
        everyone = [self.switch, *self.hosts]
        # torch looks peers up by their IPv4-mapped addresses too.
        names = "127.0.0.1 localhost\n" + "".join(
            f"{mapped}{host.address} {host.hostname}\n"
            for mapped in ("", "::ffff:")
            for host in everyone
        )
        script = f"""
            hostname "$1"
            ip address add "$2"/24 dev {INTERFACE}
            ip link set {INTERFACE} up
            ip link set lo up
            mount -n -t tmpfs tmpfs /dev/shm
            cat > /dev/shm/hosts
            mount -n --bind /dev/shm/hosts /etc/hosts
            mount -n -t tmpfs -o "$3" tmpfs /dev/shm
        """
        for host, spec in zip(everyone, [HostSpec(), *self._specs], strict=True):
            shm = f"size={spec.shm_size},{'ro' if spec.shm_read_only else 'rw'}"
            host.run("sh", "-ec", script, "sh", host.hostname, host.address, shm, input=names)

    def places(self, world_size):
        """Equal blocks of ranks, one for each host."""
        count = len(self.hosts)
        return [self.hosts[rank * count // world_size].place for rank in range(world_size)]

    def run(self, fn, world_size=None, **options):
        """Run `fn(rank)` on the hosts; on one rank each if `world_size` is None."""
        __tracebackhide__ = True
        world_size = world_size or len(self.hosts)
        return launch(fn, world_size, places=self.places(world_size), **options)

    def partition(self, host, other=None):
        """Silently drop all packets between `host` and `other`, or everyone else."""
        if other:
            self._add_rules(
                f"forward {_link(host, other)} drop", f"forward {_link(other, host)} drop"
            )
        else:
            self._add_rules(
                *(f"{chain} iifname {host.port} drop" for chain in ("forward", "input")),
                *(f"{chain} oifname {host.port} drop" for chain in ("forward", "output")),
            )

    def throttle(self, host, megabits):
        """Limit the host's link to that many megabits a second, in each direction."""
        burst = max(16384, int(megabits * 1e6 / 8 / 100))
        bucket = ["tbf", "rate", f"{megabits}mbit", "burst", burst, "latency", "200ms"]
        for side, device in self._link_ends(host):
            side.run("tc", "qdisc", "replace", "dev", device, "root", *bucket)

    def flip_bit(self, sender, receiver, *, always=False, word=FLOAT_ONE):
        """Change one bit in a TCP packet from `sender` to `receiver`, unnoticed by TCP.

        A packet is hit if its payload holds the four bytes `word` at offset 128, which spares the
        store's traffic and Gloo's headers. A float32 1.0 arrives as 1.5.
        """
        before = int.from_bytes(word, "big")
        once = "" if always else "limit rate 1/day burst 1 packets"
        self._add_rules(
            f"forward {_link(sender, receiver)} ip protocol tcp @ih,1024,32 {before:#x} {once} "
            f"counter name flips @ih,1024,32 set {before ^ 0x4000:#x}"
        )

    def flips(self):
        """How many packets have been changed."""
        words = self._nft("list counter bridge faults flips").split()
        return int(words[words.index("packets") + 1])

    def heal(self):
        self._nft("flush table bridge faults")
        for host in self.hosts:
            for side, device in self._link_ends(host):
                if "tbf" in side.run("tc", "qdisc", "show", "dev", device):
                    side.run("tc", "qdisc", "delete", "dev", device, "root")
        # An ARP request that was dropped would be repeated only after a second.
        for host in self.switch, *self.hosts:
            host.run("ip", "neighbour", "flush", "dev", INTERFACE)

    def _link_ends(self, host):
        return [(host, INTERFACE), (self.switch, host.port)]

    def _add_rules(self, *rules):
        self._nft("\n".join(f"add rule bridge faults {rule}" for rule in rules))

    def _nft(self, commands):
        self.switch.run("nft", "-f", "-", input=_RULES)
        return self.switch.run("nft", "-f", "-", input=commands + "\n")


def _link(sender, receiver):
    return f"iifname {sender.port} oifname {receiver.port}"
