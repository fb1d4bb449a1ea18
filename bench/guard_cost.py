"""The guard's cost as a ratio to plain torch, beside that of TORCH_DISTRIBUTED_DEBUG=DETAIL.

    python bench/guard_cost.py [--ranks 2] [--hosts 1] [--jobs 5] [--rounds 30]
    python bench/guard_cost.py --memory 1000000

Each mode is a job of its own, because a guard cannot be turned off. The jobs are alive together and
take turns in short rounds, so that all meet the same noise. A job's speed also depends on where
its memory happens to lie, so the comparison is repeated with new jobs. "plain again" shows what is
left of both.
"""

import argparse
import functools
import itertools
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import commcheck
from commcheck.testing import run_ranks

MODES = {
    "plain": None,
    "plain again": None,
    "default": {},
    "--strict": {"strict": True},
    "--strict --data": {"strict": True, "data": True},
    "DETAIL": None,
}


def all_reduce_step():
    import torch

    values = torch.zeros(256)
    return lambda: torch.distributed.all_reduce(values), 100


def ddp_step(**options):
    import torch
    from torch import nn

    layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.ReLU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), **options)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(320, 256)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step, 4


WORKLOADS = {
    "all_reduce of 1 KiB": all_reduce_step,
    "DDP step": ddp_step,
    # The guard's cost is by the bucket, and these are a fiftieth of the usual size.
    "DDP step, 0.5 MiB buckets": functools.partial(ddp_step, bucket_cap_mb=0.5),
}


def start(mode):
    if MODES[mode] is not None:
        commcheck.guard(**MODES[mode])


def serve(rank, mode, workload, directory):
    """Runs a round for each line in its pipe, and answers with its mean and fastest step."""
    start(mode)
    step, count = WORKLOADS[workload]()
    with open(directory / f"go{rank}") as orders, open(directory / f"done{rank}", "w", 1) as out:
        for _ in orders:
            step()
            ends = [time.perf_counter()]
            for _ in range(count):
                step()
                ends.append(time.perf_counter())
            seconds = [end - before for before, end in itertools.pairwise(ends)]
            print(statistics.mean(seconds), min(seconds), file=out)


def compare(workload, modes, options, root):
    jobs = {}
    for mode in modes:
        directory = Path(tempfile.mkdtemp(dir=root))
        pipes = [directory / f"{end}{r}" for r in range(options.ranks) for end in ("go", "done")]
        for pipe in pipes:
            os.mkfifo(pipe)
        job = json.dumps([mode, workload, str(directory)])
        process = subprocess.Popen([sys.executable, __file__, *sys.argv[1:], "--job", job])
        jobs[mode] = process, pipes
    files = {
        mode: [open(pipe, "w" if "go" in pipe.name else "r", 1) for pipe in pipes]  # noqa: SIM115
        for mode, (_, pipes) in jobs.items()
    }
    times = {mode: [] for mode in modes}
    for _ in range(options.rounds + 1):
        for mode, ends in random.sample(list(files.items()), len(files)):
            for orders in ends[::2]:
                print(file=orders)
            by_rank = [map(float, answers.readline().split()) for answers in ends[1::2]]
            times[mode].append([max(column) for column in zip(*by_rank, strict=True)])
    for mode, (process, _) in jobs.items():
        for end in files[mode]:
            end.close()
        process.wait()
    return {mode: row[1:] for mode, row in times.items()}


def summarize(rounds, plain, column):
    """Medians over the rounds, and the 95% confidence interval of the ratio's."""
    ratios = sorted(own[column] / peer[column] for own, peer in zip(rounds, plain, strict=True))
    outside = max(0, math.floor(len(ratios) / 2 - 0.98 * math.sqrt(len(ratios))) - 1)
    low, ratio, high = ratios[outside], statistics.median(ratios), ratios[-1 - outside]
    median = statistics.median(each[column] for each in rounds)
    return f"{median * 1e6:,.0f} us | {ratio:.3f} ({low:.3f}-{high:.3f})"


def many_calls_step():
    import torch

    values = torch.zeros(0)  # the guard does the same, and Gloo is done sooner

    def step():
        for work in [torch.distributed.all_reduce(values, async_op=True) for _ in range(99)]:
            work.wait()
        torch.distributed.barrier()

    return step, None


def resident_memory(mode, workload, steps, rank):
    start(mode)
    (step, _), sizes = workload(), []
    for _ in range(10):
        for _ in range(steps // 10):
            step()
        sizes.append(psutil.Process().memory_info().rss / 2**20)
    return sizes


def show_memory(modes, calls, where):
    """Training is there because small objects among its tensors can fragment the heap."""
    print("MiB on rank 0 after each tenth of the run")
    runs = {
        f"{calls:,} calls": (many_calls_step, calls // 100),
        f"{calls // 400:,} DDP steps": (WORKLOADS["DDP step, 0.5 MiB buckets"], calls // 400),
    }
    for (name, run), mode in itertools.product(runs.items(), modes):
        sizes = run_ranks(functools.partial(resident_memory, mode, *run), **where)[0]
        print(f"{name}, {mode}:", *(f"{size:.1f}" for size in sizes), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--hosts", type=int, default=1, help="simulated, on this machine")
    parser.add_argument("--jobs", type=int, default=5, help="of each mode")
    parser.add_argument("--rounds", type=int, default=30, help="of each job")
    parser.add_argument("--only", choices=["all_reduce", "DDP", *WORKLOADS])
    parser.add_argument("--default-only", action="store_true", help="skip the other modes")
    parser.add_argument("--memory", type=int, metavar="CALLS", help="measure memory instead")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    where = {"world_size": options.ranks, "hosts": options.hosts, "timeout": 3600}
    if options.job:
        mode, workload, directory = options.job
        if mode == "DETAIL":
            os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
        run_ranks(lambda rank: serve(rank, mode, workload, Path(directory)), **where)
    elif options.memory:
        modes = ["plain", "default", *([] if options.default_only else ["--strict --data"])]
        show_memory(modes, options.memory, where)
    else:
        print("| Workload | Mode | Mean step | Ratio | Fastest step | Ratio |\n" + "|---" * 6 + "|")
        alike = [name for name in WORKLOADS if name.startswith(options.only or "")]
        for workload in [options.only] if options.only in WORKLOADS else alike:
            # DETAIL crashes in DDP's constructor on Gloo.
            modes = [mode for mode in MODES if mode != "DETAIL" or "DDP" not in workload]
            modes = modes[:3] if options.default_only else modes
            times = {mode: [] for mode in modes}
            for _ in range(options.jobs):
                with tempfile.TemporaryDirectory() as root:
                    for mode, rounds in compare(workload, modes, options, root).items():
                        times[mode] += rounds
            for mode, rounds in times.items():
                cells = [summarize(rounds, times["plain"], column) for column in (0, 1)]
                print(f"| {workload} | {mode} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
