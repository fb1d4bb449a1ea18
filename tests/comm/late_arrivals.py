"""Seeded calls for which some ranks come late: around the deadline, or after the others' error."""

import random
import time

import torch.distributed as dist

from commcheck import safe_barrier
from commcheck.testing._launch import launch
from verdicts import attempt

SIZE = 8
_TIMEOUT = 0.3


def play(seed, rank):
    """The late ranks, and this rank's error."""
    dice = random.Random(seed)
    late = sorted(dice.sample(range(SIZE), dice.choice([1, 1, 2, 4, 7])))
    first_call, after_error = dice.random() < 0.5, dice.random() < 0.5
    delays = [dice.uniform(0, 0.03) for _ in range(SIZE)]
    group = dist.new_group()
    if not first_call:
        safe_barrier(group=group)
    dist.barrier()
    if rank in late:
        dist.barrier() if after_error else time.sleep(_TIMEOUT - 0.02)
        time.sleep(delays[rank])
    error = attempt(safe_barrier, group=group, timeout=30 if rank in late else _TIMEOUT).error
    if after_error and rank not in late:
        dist.barrier()
    dist.barrier()
    dist.destroy_process_group(group)
    return late, error and (type(error).__name__, error.ranks, str(error))


def run(seeds, hosts):
    """By seed, what was raised: all calls that failed, those that split, and those that wronged."""

    def body(rank):
        safe_barrier()
        return [play(seed, rank) for seed in seeds]

    results = launch(body, SIZE, hosts=hosts, timeout=60 + 10 * len(seeds))
    failed, split, innocent = {}, {}, {}
    for seed, outcomes in zip(seeds, zip(*results, strict=True), strict=True):
        late, errors = outcomes[0][0], {error for _, error in outcomes}
        if any(errors):
            failed[seed] = errors
        if len(errors) > 1:
            split[seed] = errors
        if any(error and not (error[1] and set(error[1]) <= set(late)) for error in errors):
            innocent[seed] = late, errors
    return failed, split, innocent
