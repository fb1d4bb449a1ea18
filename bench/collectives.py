"""Checked collectives against torch's and mpi4py's, in the same processes and the same run.

    python bench/collectives.py [--only REGEX] [--ranks N] [--bind] [--plot FILE.svg]

The root alternates, so that a sender cannot run ahead. Contenders take turns in short batches, and
each figure is the median batch on the slowest rank. "2 hosts" are two halves of the ranks that
talk over loopback. `--only sweep` runs every size from 8 B to 256 MiB, and `--plot` draws that.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

MIB = 1 << 20
SIZES = {"64 B": 64, "16 KiB": 16 << 10, "1 MiB": MIB, "64 MiB": 64 * MIB}
TEXT = "/scratch/job-000123/results/tmp_k2x9q7ab"  # 40 bytes
BATCH_SECONDS = 0.04

Work = Callable[[int], object]  # takes the root


class Ranks:
    def __init__(self, only: str, batches: int = 9) -> None:
        import torch
        import torch.distributed as dist
        from mpi4py import MPI

        import commcheck
        from commcheck.testing._store import serve_on

        torch.set_num_threads(1)
        self.only = only
        self.batches = batches
        self.mpi = MPI.COMM_WORLD
        self.rank, self.size = self.mpi.rank, self.mpi.size
        server = serve_on() if self.rank == 0 else None
        port = self.mpi.bcast(server and server.port)
        store = server or dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        commcheck.safe_barrier()
        os.environ["COMMCHECK_HOST_ID"] = str(2 * self.rank // self.size)
        self.two_hosts = "2 hosts" + (f" of {self.size // 2}" if self.size > 2 else "")
        self.apart = dist.new_group()
        commcheck.safe_barrier(group=self.apart)

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)

    def slowest(self, value: float) -> float:
        import torch
        import torch.distributed as dist

        # Not through MPI, whose waiting ranks spin.
        largest = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(largest, dist.ReduceOp.MAX)
        return largest.item()

    def time(self, work: Work, laps: int, warm: bool = True) -> float:
        roots = list(range(self.size)) * laps
        for root in (self.size - 1, 0, self.size - 1) if warm else ():
            work(root)
        start = time.perf_counter()
        for root in roots:
            work(root)
        return self.slowest((time.perf_counter() - start) / len(roots))

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None

    def compare(self, name: str, checked: Work, **peers: Work) -> None:
        if not self.wants(name):
            return
        works = {"commcheck": checked, **peers}
        laps = {
            label: max(1, int(BATCH_SECONDS / self.size / self.time(work, 3)))
            for label, work in works.items()
        }
        batches = [{k: self.time(works[k], laps[k]) for k in works} for _ in range(self.batches)]
        ours, *theirs = (statistics.median(batch[label] for batch in batches) for label in works)
        for label, seconds in zip(peers, theirs, strict=True):
            self.say(
                f"{name:<42}{ours * 1e6:>10.2f} us   {label:<22}{seconds * 1e6:>10.2f} us"
                f"{ours / seconds:>8.3f}x its time{seconds / ours:>8.1f}x faster"
            )


def strings(ranks: Ranks) -> None:
    import torch.distributed as dist

    from commcheck import safe_broadcast_str

    def plain(root: int) -> None:
        dist.broadcast_object_list([TEXT], root)

    def checked(root: int) -> None:
        safe_broadcast_str(TEXT, root)

    mpi, apart = ranks.mpi, ranks.apart
    if ranks.size > 2:
        ranks.compare(f"string, {ranks.size} ranks", checked, broadcast_object_list=plain)
    else:
        ranks.compare(
            "string, one host",
            checked,
            broadcast_object_list=plain,
            mpi4py=lambda root: mpi.bcast(TEXT, root),
        )
    ranks.compare(
        f"string, {ranks.two_hosts}",
        lambda root: safe_broadcast_str(TEXT, root, group=apart),
        broadcast_object_list=plain,
    )


def tensors(ranks: Ranks, label: str) -> None:
    import torch
    import torch.distributed as dist

    from commcheck import safe_all_gather, safe_broadcast, safe_gather

    data = torch.ones(SIZES[label] // 4)
    array = data.numpy()
    slots = [torch.empty_like(data) for _ in range(ranks.size)]
    if ranks.size == 2:
        ranks.compare(
            f"broadcast, {label}, one host",
            lambda root: safe_broadcast(data, root),
            gloo=lambda root: dist.broadcast(data, root),
            mpi4py=lambda root: ranks.mpi.Bcast(array, root),
        )
        # Gloo fills buffers that are reused, while the checked gathers pay for new ones.
        ranks.compare(
            f"gather, {label}, one host",
            lambda root: safe_gather(data, root),
            gloo=lambda root: dist.gather(data, slots if root == ranks.rank else None, root),
        )
    ranks.compare(
        f"broadcast, {label}, {ranks.two_hosts}",
        lambda root: safe_broadcast(data, root, group=ranks.apart),
        gloo=lambda root: dist.broadcast(data, root),
    )
    if len(array) < MIB:
        ranks.compare(
            f"all-gather, {label}, {ranks.two_hosts}",
            lambda _: safe_all_gather(data, group=ranks.apart),
            gloo=lambda _: dist.all_gather(slots, data),
        )


def sweep(ranks: Ranks, plot: Path | None) -> None:
    """Broadcasts of every size, and just beyond each size at which the route changes."""
    import torch
    import torch.distributed as dist

    from commcheck import safe_broadcast

    sizes = sorted({8, *(4**power for power in range(3, 15)), 4097, 16385})
    memory = torch.ones(sizes[-1], dtype=torch.uint8)

    def measure(data: torch.Tensor) -> dict[str, float]:
        array = data.numpy()
        works: dict[str, Work] = {
            "commcheck, 2 hosts": lambda root: safe_broadcast(data, root, group=ranks.apart),
            "commcheck, one host": lambda root: safe_broadcast(data, root),
            "Gloo": lambda root: dist.broadcast(data, root),
            "mpi4py, one host": lambda root: ranks.mpi.Bcast(array, root),
        }
        laps = max(1, min(20, 4 * MIB // len(array)))
        large = len(array) > 32 * MIB
        batches = [
            {label: ranks.time(work, laps, warm=not large) for label, work in works.items()}
            for _ in range(min(ranks.batches, 2) if large else ranks.batches)
        ]
        times = {label: statistics.median(batch[label] for batch in batches) for label in works}
        ranks.say(
            f"{len(array):>10} B" + "".join(f"  {k}: {t * 1e6:.1f} us" for k, t in times.items())
        )
        return times

    rows = [measure(memory[:size]) for size in sizes]
    if plot and ranks.rank == 0:
        draw(sizes, rows, plot)


def draw(sizes: list[int], rows: list[dict[str, float]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 4), layout="constrained")
    axes = figure.subplots()
    for label in rows[0]:
        style = ".-" if "commcheck" in label else ".--"
        axes.loglog(sizes, [row[label] * 1e6 for row in rows], style, label=label)
    ticks = {"8 B": 8, "256 B": 256, "4 KiB": 4096, "64 KiB": 65536, "1 MiB": MIB}
    ticks |= {"16 MiB": 16 * MIB, "256 MiB": 256 * MIB}
    axes.set_xticks(list(ticks.values()), list(ticks))
    axes.minorticks_off()
    axes.set(xlabel="Size of a broadcast between 2 ranks", ylabel="Microseconds a call")
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def beside_busy_children(ranks: Ranks) -> None:
    """As with data loaders that leave no core idle."""
    import torch
    import torch.distributed as dist

    from commcheck import safe_broadcast

    def compare(name: str, data: torch.Tensor) -> None:
        ranks.compare(
            f"busy host, broadcast, {name}",
            lambda root: safe_broadcast(data, root),
            gloo=lambda root: dist.broadcast(data, root),
        )

    sizes = {"4 KiB": 4096, "1 MiB": MIB, "64 MiB": 64 * MIB}
    if not any(ranks.wants(f"busy host, broadcast, {name}") for name in sizes):
        return
    command = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    count = -(-len(os.sched_getaffinity(0)) // ranks.size)
    children = [subprocess.Popen(command) for _ in range(count)]
    try:
        for name, size in sizes.items():
            compare(name, torch.rand(size // 4))
    finally:
        for child in children:
            child.kill()
            child.wait()


def own_threads_time() -> float:
    threads = [thread.ident or 0 for thread in threading.enumerate() if thread.name == "commcheck"]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread)) for thread in threads)


def footprint(ranks: Ranks) -> None:
    import numpy as np

    from commcheck import safe_barrier, safe_broadcast

    if not ranks.wants("footprint"):
        return
    groups: dict[str, Any] = {"one host": None, "2 hosts": ranks.apart}
    data = np.ones(256 * MIB, np.uint8)
    for name, group in groups.items():
        safe_barrier(group=group)
        start, watcher_start = time.process_time(), own_threads_time()
        if ranks.rank == 1:
            time.sleep(2)
        watcher = (own_threads_time() - watcher_start) / 2
        safe_barrier(group=group)
        (waiting, _), (_, idle) = ranks.mpi.allgather(((time.process_time() - start) / 2, watcher))
        tracemalloc.start()
        safe_broadcast(data, group=group)
        peak = ranks.slowest(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        ranks.say(
            f"{name}: a waiting rank uses {waiting:.2%} of a core and an idle watcher {idle:.2%}; "
            f"a 256 MiB broadcast allocates {peak / 1024:.0f} KiB"
        )
    maps = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in maps if "/commcheck-" in line and "shm" in line]
    shared = sum(int(end, 16) - int(start, 16) for start, end in spans)
    ranks.say(f"shared memory: {shared / ranks.size / MIB:.2f} MiB a rank")


def run_as_ranks(size: int, bind: bool = False) -> None:
    """Runs this command again under mpiexec, with `--as-rank`."""
    mpiexec, binding = Path(sys.executable).with_name("mpiexec"), ["-bind-to", "hwthread"] * bind
    command = [mpiexec, *binding, "-n", str(size), sys.executable, *sys.argv, "--as-rank"]
    subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows that this regex finds")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--bind", action="store_true", help="give each rank a core of its own")
    parser.add_argument("--batches", type=int, default=9)
    parser.add_argument("--plot", type=Path, help="of the sweep; needs matplotlib")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    if not options.as_rank:
        for size in [2] if options.only == "sweep" else options.ranks:
            run_as_ranks(size, options.bind)
        return
    import torch.distributed as dist

    ranks = Ranks(options.only, options.batches)
    strings(ranks)
    for label in SIZES if ranks.size <= 4 else ():
        tensors(ranks, label)
    if options.only == "sweep":
        sweep(ranks, options.plot)
    if ranks.size == 2:
        beside_busy_children(ranks)
        footprint(ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
