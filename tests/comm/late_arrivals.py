"""Seeded calls for which some ranks come late: around the deadline, or after the others' error."""

import random
import tempfile
import time
from pathlib import Path

import torch.distributed as dist

import strikes
from commcheck import safe_barrier
from commcheck._base import hooks, timings
from commcheck.testing._launch import launch
from verdicts import attempt
from waiting import Flags

SIZE = 8
_SPREAD = 0.03  # the others give up this long after all of them wait, amid the late arrivals


def play(seed, rank, flags):
    """The late ranks, and this rank's error."""
    dice = random.Random(seed)
    late = sorted(dice.sample(range(SIZE), dice.choice([1, 1, 2, 4, 7])))
    first_call, after_error = dice.random() < 0.5, dice.random() < 0.5
    delays = [dice.uniform(0, 2 * _SPREAD) for _ in range(SIZE)]
    if not first_call and dice.random() < 0.5:  # links leave the round open for a while longer
        delays = [delay + timings.link_grace for delay in delays]
    group = dist.new_group()
    if not first_call:
        safe_barrier(group=group)
    punctual = [each for each in range(SIZE) if each not in late]
    if rank in punctual:
        strikes.flag_when_waiting(flags)
        strikes.while_waiting(lambda: time.sleep(_SPREAD), lambda: flags.are_set(punctual))
        strikes.time_out_when(lambda: flags.are_set(punctual))
    elif after_error:
        dist.barrier()
    else:
        flags.wait(punctual)
        time.sleep(delays[rank])
    error = attempt(safe_barrier, group=group).error
    hooks.while_waiting.clear()
    if after_error and rank not in late:
        dist.barrier()
    dist.barrier()
    dist.destroy_process_group(group)
    return late, error and (type(error).__name__, error.ranks, str(error))


def run(seeds, hosts, changed=None):
    """By seed, the errors of all calls, of split ones, and of those that blame a punctual rank."""

    def body(rank):
        safe_barrier()
        return [play(seed, rank, Flags(Path(directory, str(seed)))) for seed in seeds]

    changed = {"call_interval": 0.02, **(changed or {})}
    with tempfile.TemporaryDirectory() as directory:
        for seed in seeds:
            Path(directory, str(seed)).mkdir()
        results = launch(body, SIZE, hosts=hosts, timeout=60 + 10 * len(seeds), timings=changed)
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
