"""How often the guard names a rank that is 20% slower in 50 steps, and how often a healthy one.

python bench/stragglers.py [--ranks 3] [--hosts 1] [--jobs 5] [--steps 50] [--only NAME]
"""

import argparse
import functools
import logging
import os
import random
import re
import time

import commcheck
from commcheck.testing import run_ranks

SLOW_RANK = 1


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


# For each job: the rows of a rank's batch, and what else it does in a step.
def sleeps(rank, step, usual):
    time.sleep(0.2 * usual * (rank == SLOW_RANK))
    return 500


def computes(rank, step, usual):
    spin(0.2 * usual * (rank == SLOW_RANK))
    return 500


def has_larger_batch(rank, step, usual):
    return 625 if rank == SLOW_RANK else 500


def healthy(rank, step, usual):
    return 500


def healthy_uneven_batches(rank, step, usual):
    return random.Random(f"{os.getpid()} {step}").randint(100, 900)


def healthy_rank_0_saves(rank, step, usual):
    time.sleep(3 * usual * (rank == 0 and step % 5 == 0))
    return 500


JOBS = [sleeps, computes, has_larger_batch, healthy, healthy_uneven_batches, healthy_rank_0_saves]


def train(job, steps, rank):
    import torch
    from torch import nn

    torch.set_num_threads(1)
    model = nn.Sequential(*(each for _ in range(4) for each in (nn.Linear(256, 256), nn.ReLU())))
    optimizer, data = torch.optim.SGD(model.parameters(), lr=0.001), torch.randn(900, 256)

    def step(rows):
        optimizer.zero_grad()
        model(data[:rows]).square().mean().backward()
        optimizer.step()

    for _ in range(5):
        before = time.thread_time()
        step(500)
    usual = torch.tensor(time.thread_time() - before)
    torch.distributed.all_reduce(usual, torch.distributed.ReduceOp.MAX)

    warnings, handler = [], logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("commcheck").addHandler(handler)
    commcheck.guard()
    model = nn.parallel.DistributedDataParallel(model)
    for number in range(steps):
        step(job(rank, number, float(usual)))
    torch.distributed.destroy_process_group()
    return warnings


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--hosts", type=int, default=1, help="simulated, on this machine")
    parser.add_argument("--jobs", type=int, default=5, help="of each kind")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--only", default="", help="the jobs whose names begin so")
    parser.add_argument("--verbose", action="store_true", help="print the warnings")
    options = parser.parse_args()
    print("| Job | Runs | Named the slow rank | Named another |\n" + "|---" * 4 + "|")
    for job in (each for each in JOBS if each.__name__.startswith(options.only)):
        right = wrong = 0
        for _ in range(options.jobs):
            run = functools.partial(train, job, options.steps)
            text = "\n".join(run_ranks(run, options.ranks, hosts=options.hosts, timeout=3600)[0])
            named = set(re.findall(r"ranks? ([-\d, ]+) on .* stragglers?:", text))
            expected = set() if job.__name__.startswith("healthy") else {str(SLOW_RANK)}
            right, wrong = right + bool(named & expected), wrong + bool(named - expected)
            if options.verbose and text:
                print(text)
        print(f"| {job.__name__} | {options.jobs} | {right} | {wrong} |", flush=True)


if __name__ == "__main__":
    main()
