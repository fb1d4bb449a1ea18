"""Compares commcheck-bench's plain timings with a bare loop of the same torch calls.

    python bench/bare_loop.py [--rounds 15] [--ranks 2]

The two take turns, so that a change in the machine's load affects both. Each figure is the median,
over the rounds, of the slowest rank's median latency.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

from commcheck._cli.main import main as run_command

SIZES = (1 << 12, 1 << 16, 1 << 20, 1 << 24)
COLLECTIVES = ("broadcast", "all_reduce", "all_to_all")


def bare_rank(rank, ranks, rendezvous, results):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    medians = {}
    for name in COLLECTIVES:
        for size in SIZES:
            data, output = torch.zeros(size // 4), torch.zeros(size // 4)
            call, arguments = {
                "broadcast": (dist.broadcast, (data, 0)),
                "all_reduce": (dist.all_reduce, (data,)),
                "all_to_all": (dist.all_to_all_single, (output, data)),
            }[name]
            times = []
            for _ in range(min(100, max(7, (1 << 25) // size))):
                start = time.perf_counter()
                call(*arguments)
                times.append(time.perf_counter() - start)
            medians[name, size] = statistics.median(times[2:]) * 1e6
    dist.destroy_process_group()
    results.put(medians)


def bare_round(ranks, directory):
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    processes = [
        context.Process(target=bare_rank, args=(rank, ranks, directory / "rendezvous", results))
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    by_rank = [results.get(timeout=300) for _ in processes]
    for process in processes:
        process.join()
    return {key: max(medians[key] for medians in by_rank) for key in by_rank[0]}


def run_silently(command):
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(run_command(list(map(str, command))))


def bench_round(ranks, directory):
    output = directory / "results.json"
    command = ["bench", "--backend", "gloo", "-J", output]
    command += ["--nproc", ranks, "--collective", *COLLECTIVES]
    command += ["-b", SIZES[0], "-e", SIZES[-1], "-f", SIZES[1] // SIZES[0]]
    process = multiprocessing.get_context("fork").Process(target=run_silently, args=(command,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"commcheck-bench exited with {process.exitcode}")
    return {
        (result["collective"], result["size_bytes"]): result["median_us"]
        for result in json.loads(output.read_text())["results"]
        if result["variant"] == "plain"
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    bare, bench = defaultdict(list), defaultdict(list)
    for _ in range(options.rounds):
        for samples, run in ((bare, bare_round), (bench, bench_round)):
            with tempfile.TemporaryDirectory() as directory:
                for key, median in run(options.ranks, Path(directory)).items():
                    samples[key].append(median)
    print(
        f"{'collective':12}{'bytes':>10}{'bare us':>10}{'(range)':>16}{'bench us':>10}{'ratio':>7}"
    )
    for (name, size), samples in bare.items():
        theirs, ours = statistics.median(samples), statistics.median(bench[name, size])
        spread = f"({min(samples):.0f}-{max(samples):.0f})"
        print(f"{name:12}{size:10}{theirs:10.0f}{spread:>16}{ours:10.0f}{ours / theirs:7.2f}")
    ratios = [statistics.median(bench[key]) / statistics.median(bare[key]) for key in bare]
    print(f"geometric mean of the ratios: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
