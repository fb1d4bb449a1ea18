"""Checked collectives against torch's and mpi4py's, in the same processes and the same run.

    python bench/collectives.py [--only TEXT]

The root alternates, so that a sender cannot run ahead. Contenders take turns in short batches, and
each figure is the median batch on the slowest rank.
"""

import argparse
import os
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
TEXT = "/scratch/job-000123/results/tmp_k2x9q7ab"  # 40 bytes
BATCHES = 9
BATCH_SECONDS = 0.04

Work = Callable[[int], object]  # takes the root


class Ranks:
    def __init__(self, only: str) -> None:
        import torch
        import torch.distributed as dist
        from mpi4py import MPI

        import commcheck
        from commcheck.testing._store import serve_on

        torch.set_num_threads(1)
        self.only = only
        self.mpi = MPI.COMM_WORLD
        self.rank, self.size = self.mpi.rank, self.mpi.size
        server = serve_on() if self.rank == 0 else None
        port = self.mpi.bcast(server and server.port)
        store = server or dist.TCPStore("127.0.0.1", port)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.size)
        commcheck.safe_barrier()
        os.environ["COMMCHECK_HOST_ID"] = str(self.rank)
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

    def time(self, work: Work, laps: int) -> float:
        roots = list(range(self.size)) * laps
        work(self.size - 1)
        work(0)
        work(self.size - 1)
        start = time.perf_counter()
        for root in roots:
            work(root)
        return self.slowest((time.perf_counter() - start) / len(roots))

    def compare(self, name: str, checked: Work, **peers: Work) -> None:
        if self.only not in name:
            return
        works = {"commcheck": checked, **peers}
        laps = {
            label: max(1, int(BATCH_SECONDS / self.size / self.time(work, 3)))
            for label, work in works.items()
        }
        batches = [{k: self.time(works[k], laps[k]) for k in works} for _ in range(BATCHES)]
        ours, *theirs = (statistics.median(batch[label] for batch in batches) for label in works)
        for label, seconds in zip(peers, theirs, strict=True):
            self.say(
                f"{name:<34}{ours * 1e6:>10.2f} us   {label:<22}{seconds * 1e6:>10.2f} us"
                f"{ours / seconds:>8.3f}x its time{seconds / ours:>8.1f}x faster"
            )


def strings(ranks: Ranks) -> None:
    import torch.distributed as dist

    from commcheck import safe_broadcast_str

    def plain(root: int) -> None:
        dist.broadcast_object_list([TEXT], root)

    def checked(root: int) -> None:
        safe_broadcast_str(TEXT, root)

    if ranks.size > 2:
        ranks.compare(f"string, {ranks.size} ranks", checked, broadcast_object_list=plain)
        return
    mpi, apart = ranks.mpi, ranks.apart
    ranks.compare(
        "string", checked, broadcast_object_list=plain, mpi4py=lambda root: mpi.bcast(TEXT, root)
    )
    ranks.compare(
        "string, a host a rank",
        lambda root: safe_broadcast_str(TEXT, root, group=apart),
        broadcast_object_list=plain,
    )


def tensors(ranks: Ranks, mebibytes: int) -> None:
    import torch
    import torch.distributed as dist

    from commcheck import safe_broadcast, safe_gather

    data = torch.rand(mebibytes * MIB // 4)
    array = data.numpy()
    slots = [torch.zeros_like(data) for _ in range(ranks.size)]
    ranks.compare(
        f"broadcast, {mebibytes} MiB",
        lambda root: safe_broadcast(data, root),
        gloo=lambda root: dist.broadcast(data, root),
        mpi4py=lambda root: ranks.mpi.Bcast(array, root),
    )
    # Gloo fills buffers that are reused, while safe_gather pays for new ones.
    ranks.compare(
        f"gather, {mebibytes} MiB",
        lambda root: safe_gather(data, root),
        gloo=lambda root: dist.gather(data, slots if root == ranks.rank else None, root),
    )
    ranks.compare(
        f"broadcast, {mebibytes} MiB, a host a rank",
        lambda root: safe_broadcast(data, root, group=ranks.apart),
        gloo=lambda root: dist.broadcast(data, root),
    )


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

    command = [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]
    count = -(-len(os.sched_getaffinity(0)) // ranks.size)
    children = [subprocess.Popen(command) for _ in range(count)]
    try:
        for name, size in ("4 KiB", 4096), ("1 MiB", MIB), ("64 MiB", 64 * MIB):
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

    if ranks.only not in "footprint":
        return
    groups: dict[str, Any] = {"one host": None, "a host a rank": ranks.apart}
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    if not options.as_rank:
        mpiexec = Path(sys.executable).with_name("mpiexec")
        for size in (2, 8) if options.only in "string, 8 ranks" else (2,):
            command = [mpiexec, "-n", str(size), sys.executable, *sys.argv, "--as-rank"]
            subprocess.run(command, check=True, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
        return
    import torch.distributed as dist

    ranks = Ranks(options.only)
    strings(ranks)
    if ranks.size == 2:
        tensors(ranks, 1)
        tensors(ranks, 64)
        beside_busy_children(ranks)
        footprint(ranks)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
