"""What agreement costs as a job grows, and whether anything piles up as it runs.

    python bench/scale.py [real] [first_call] [simulated] [paths] [soak]

real:       64 ranks, on one host and on 8.
first_call: the store requests and connections of a rank.
simulated:  1,024 hosts. A thread stands for each, and runs the real tree on TCP over loopback.
paths:      so many threads queue for the cores. This runs only a tree's longest path, with the
            children of the hosts on it, and with a delay on its links.
soak:       100,000 calls on 2 hosts of 2 ranks, counting memory, descriptors and store keys.
"""

import argparse
import contextlib
import gc
import os
import resource
import socket
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch.distributed as dist

import commcheck
from commcheck._comm import communicator_of
from commcheck._native.links import Tree, TreeRounds
from commcheck._protocol import sign
from commcheck._rounds import Topology
from commcheck._store import Connection
from commcheck.testing import run_ranks

TEXT = "/scratch/job-000123/results/tmp_k2x9q7ab"


def real() -> None:
    def body(rank: int) -> tuple[list[float], int]:
        def plain(root: int) -> None:
            dist.broadcast_object_list([TEXT], root)

        def checked(root: int) -> None:
            commcheck.safe_broadcast_str(TEXT, root)

        seconds = []
        for work, calls in [(checked, 1), (checked, 64), (plain, 64)]:
            dist.barrier()
            start = time.perf_counter()
            for root in range(calls):
                work(root)
            seconds.append((time.perf_counter() - start) / calls)
        time.sleep(6 * (rank % 2))
        try:
            commcheck.safe_barrier(timeout=3)
        except commcheck.MissingRankError as error:
            assert error.ranks == tuple(range(1, 64, 2)), error
            dist.barrier()
            return seconds, len(str(error).splitlines())
        raise AssertionError("half the ranks were late, and nothing was raised")

    os.environ["COMMCHECK_WARN_AFTER"] = "1h"
    for hosts in (1, 8):
        results: Any = run_ranks(body, 64, hosts=hosts, timeout=600)
        first, ours, theirs = np.max([seconds for seconds, _ in results], axis=0) * 1e3
        print(
            f"64 ranks on {hosts} host(s): first call {first:.0f} ms, then {ours:.2f} ms against "
            f"{theirs:.1f} ms for broadcast_object_list ({theirs / ours:.1f}x faster); "
            f"32 late ranks take {results[0][1]} lines"
        )


def first_call() -> None:
    def body(rank: int) -> tuple[int, int, int]:
        requests: list[str] = []
        request, wait = Connection._request, Connection.wait

        def count(store: Connection, name: str, key: Any, *rest: Any) -> Any:
            requests.append(str(key))
            return request(store, name, key, *rest)

        def count_wait(store: Connection, key: str, *rest: Any) -> bytes:
            requests.append(key)
            return wait(store, key, *rest)

        group = dist.new_group()
        commcheck.safe_barrier()  # the watcher starts once for all groups
        patched: Any = Connection
        patched._request, patched.wait = count, count_wait
        commcheck.safe_barrier(group=group)
        key = communicator_of(group).key
        first = sum(key in each or "machine/" in each for each in requests)
        for _ in range(100):
            commcheck.safe_barrier(group=group)
        later = sum(key in each or "machine/" in each for each in requests) - first
        port = int(os.environ["MASTER_PORT"])
        sockets = psutil.Process().net_connections()
        return first, later, sum(bool(s.raddr) and s.raddr[1] == port for s in sockets) - 1

    for hosts in (1, 2):
        counts = np.array(run_ranks(body, 8 * hosts, hosts=hosts, timeout=300))
        first, later, connections = counts.mean(axis=0)
        print(
            f"{hosts} host(s) of 8 ranks, store requests a rank: {first:.1f} in a group's first "
            f"call (a leader {counts[::8, 0].mean():.1f}) and {later:.0f} in the next 100; "
            f"{connections:.0f} connections besides torch's"
        )


def link(listener: socket.socket, delay: float) -> tuple[socket.socket, socket.socket]:
    """Two ends. With a delay, a thread for each direction holds each frame at least that long."""

    def pass_on(source: socket.socket, target: socket.socket) -> None:
        with contextlib.suppress(OSError), source:
            while data := source.recv(1 << 16):
                time.sleep(delay)
                target.sendall(data)

    near, far = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in near, far:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if not delay:
        return near, far
    middle, beyond = link(listener, 0)
    for ends in (far, middle), (middle, far):
        threading.Thread(target=pass_on, args=ends, daemon=True).start()
    return near, beyond


def time_tree(
    parents: dict[int, int], delays: dict[int, float], rounds: int
) -> tuple[float, float]:
    """The median seconds of a round, and the CPU seconds that it costs each host."""
    size = len(parents) + 1
    up, down = {0: -1}, defaultdict(list)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for child, parent in parents.items():
            ends = link(listener, delays.get(child, 0))
            up[child] = ends[0].detach()
            down[parent].append(ends[1].detach())
    trees = {host: Tree(up[host], down[host], 60) for host in up}
    signature, ends_at = sign(call="safe_broadcast_str", root=size - 1), []
    source = max(up)

    def host(rank: int) -> float:
        tree, own = TreeRounds(None, trees[rank], [rank]), TEXT.encode() * (rank == source)
        for number in range(1, rounds + 3):
            if number == 3:
                start = time.thread_time()
            if tree.meet(number, signature, own, b"", source, False) is None:
                assert tree.wait(60)
            assert tree.payloads() == [TEXT.encode()]
            if rank == 0:
                ends_at.append(time.perf_counter())
        return (time.thread_time() - start) / rounds

    with ThreadPoolExecutor(size) as pool:
        cpu = list(pool.map(host, trees))
    return float(np.median(np.diff(ends_at[2:]))), float(np.mean(cpu))


def simulated() -> None:
    time_trees([1024], whole=True, delays=[0])


def paths() -> None:
    time_trees([16, 1024, 2000, 12500], whole=False, delays=[0, 50, 1000])


def time_trees(sizes: list[int], whole: bool, delays: list[int]) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    print(" hosts  simulated  depth  delay, us  ms a round  us of CPU a host")
    for hosts in sizes:
        parents = Topology([[host] for host in range(hosts)]).parents
        path = [hosts - 1]
        while path[-1]:
            path.append(parents[path[-1]])
        if not whole:
            parents = {child: parent for child, parent in parents.items() if parent in path}
        for delay in delays:
            seconds, cpu = time_tree(parents, dict.fromkeys(path, delay / 1e6), 10 if whole else 40)
            print(
                f"{hosts:>6}{len(parents) + 1:>11}{len(path) - 1:>7}{delay:>11}"
                f"{seconds * 1e3:>12.2f}{cpu * 1e6:>18.0f}",
                flush=True,
            )


def soak() -> None:
    def body(rank: int) -> list[tuple[int, int, int, int]]:
        process, store = psutil.Process(), dist.distributed_c10d._get_default_store()
        data = np.zeros(20_000, np.uint8)
        samples = []
        for number in range(1, 100_001):
            if number % 100:
                commcheck.safe_broadcast_str(TEXT, number % 4, tag=f"step {number}")
            else:
                commcheck.safe_all_gather(data)
            if number in (5_000, 50_000, 100_000):
                gc.collect()
                dist.barrier()
                samples.append(
                    (number, process.memory_info().rss, process.num_fds(), store.num_keys())
                )
                dist.barrier()
        return samples

    results: Any = run_ranks(body, 4, hosts=2, timeout=1800)
    for calls, memory, descriptors, keys in np.max(results, axis=0):
        print(f"after {calls:>6} calls: {memory >> 10} KiB, {descriptors} descriptors, {keys} keys")


if __name__ == "__main__":
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    parts = {part.__name__: part for part in (real, first_call, simulated, paths, soak)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="PART")
    for name in parser.parse_args().parts or parts:
        parts[name]()
