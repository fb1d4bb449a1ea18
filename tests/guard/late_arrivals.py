"""Seeded plain calls under the guard, each on a new group, for which some of 8 ranks come late."""

import random
import re
import time
from datetime import timedelta
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist

import commcheck

SIZE = 8
_LIMIT = 0.5


class Outcome(NamedTuple):
    began: float
    arrived: float
    ranks: tuple[int, ...]
    report: str


class Results(NamedTuple):
    """The first four have the reports of such calls, by seed."""

    split: dict[int, set[str]]
    innocent: dict[int, set[str]]  # a rank that came in time is blamed
    incomplete: dict[int, set[str]]  # a late rank is not
    unraised: dict[int, set[str]]
    deadlocks: int  # in the log
    descriptors: list[int]  # the most that a rank had open, at each call


def plan(seed):
    """The late ranks, each with whether it makes the call once the others have raised."""
    dice = random.Random(seed)
    return {rank: dice.random() < 0.5 for rank in dice.sample(range(SIZE), dice.randint(1, 3))}


def play(job, seed, rank):
    late = plan(seed)
    job.meet(f"ready-{seed}", range(SIZE))
    group = dist.new_group(timeout=timedelta(seconds=600))
    job.meet(f"connected-{seed}", range(SIZE))
    outcome = None
    if rank not in late:
        time.sleep(random.Random(f"{seed} {rank}").uniform(0, _LIMIT / 10))
        outcome = attempt(group)
    job.meet(f"raised-{seed}", range(SIZE))
    if late.get(rank):
        outcome = attempt(group)
    job.meet(f"done-{seed}", range(SIZE))
    dist.destroy_process_group(group)
    return outcome, psutil.Process().num_fds()


def attempt(group):
    began, arrived = time.monotonic(), float("inf")
    try:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        arrived = time.monotonic()
        work.wait()
    except commcheck.MissingRankError as error:
        return Outcome(began, arrived, error.ranks, str(error).split("\n  The backend raised")[0])
    return Outcome(began, arrived, (), "")


def run(job, seeds, hosts):
    def body(rank):
        return [play(job, seed, rank) for seed in seeds]

    options = {"limit": _LIMIT, "warn_after": 1000, "timeout": 60 + 10 * len(seeds)}
    by_rank = job.run(body, SIZE, hosts=hosts, **options)
    results = Results({}, {}, {}, {}, len(re.findall("commcheck.*deadlock", job.log)), [])
    for seed, played in zip(seeds, zip(*by_rank, strict=True), strict=True):
        results.descriptors.append(max(count for _, count in played))
        late = plan(seed).keys()
        came = {rank: outcome for rank, (outcome, _) in enumerate(played) if outcome}
        # A busy machine can make any rank late.
        deadline = min(each.began for each in came.values()) + _LIMIT
        punctual = {rank for rank, each in came.items() if each.arrived < deadline}
        reports = {each.report for each in came.values() if each.report}
        blamed = {rank for each in came.values() for rank in each.ranks}
        for found, is_so in [
            (results.split, len(reports) > 1),
            (results.innocent, blamed & punctual),
            (results.incomplete, late - blamed),
            # The last rank to come may complete the call that the others have given up.
            (results.unraised, any(not came[rank].report for rank in came.keys() - late)),
        ]:
            if is_so:
                found[seed] = reports
    return results
