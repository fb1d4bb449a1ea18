"""The run from joining to the last cycle, as every rank's measuring thread sees it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import commcheck
from commcheck._base import Deadline
from commcheck._cli.bench.latencies import Latencies, RankSummary
from commcheck._cli.bench.measure import join, memory
from commcheck._cli.bench.measure.coordinator import Coordinator
from commcheck._cli.bench.measure.meter import Meter
from commcheck._cli.bench.measure.pairs import PairTester
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.measure.survey import Survey
from commcheck._cli.bench.measure.workspace import Workspace
from commcheck._cli.bench.options import BenchOptions
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import CHECKED, Case, make_plan, variants
from commcheck._cli.bench.report.recorder import Recorder
from commcheck._cli.bench.results import BenchJob
from commcheck._cli.host import host_name
from commcheck._cli.numbers import format_size
from commcheck._comm import describe_route
from commcheck._torch import destroy_groups


def run(
    options: BenchOptions,
    placement: Placement,
    progress: RankProgress,
    stores: Callable[[], tuple[dist.Store, dist.Store]],
    recorder: Recorder,
) -> None:
    workload = options.workload
    torch.set_num_threads(1)  # idle OpenMP threads spin, and would disturb the next timed call
    on_gpu = join.usable_gpus(workload) > 0
    backend = "nccl" if on_gpu else "gloo"
    plan = make_plan(workload, placement.size, on_gpu)
    if not on_gpu:  # refused without waiting for the other ranks; `join` looks closer
        memory.require_host_room(plan, placement.local_size or 1, host_name())
    if placement.rank == 0:
        recorder.prepare(plan, placement, backend)

    own_store, group_store = stores()
    coordinator = Coordinator(own_store, placement, progress.align)
    group = join.join(options, plan, placement, coordinator, group_store)
    route = None
    if any(CHECKED in variants(case, workload) for case in plan.cases):
        commcheck.safe_barrier(timeout=2 * options.timeout)
        route = describe_route()
    survey = None
    if group.rank == 0:
        if workload.pairs:
            survey = Survey(group.members, plan.pair_bytes, options.slow_below)
        job = BenchJob(placement.launcher, backend, route, join.versions(on_gpu), group.members)
        recorder.start(job, plan, survey.pairs if survey else None)

    space = Workspace(group)
    meter = Meter(workload, space, coordinator, progress, options.timeout)
    tester = PairTester(space, coordinator, progress, plan.pair_bytes, workload.check)
    deadline = Deadline(workload.duration or math.inf)
    totals: dict[tuple[Case, str], Latencies] = defaultdict(Latencies)

    def time_left() -> bool:
        """Rank 0's clock decides. The first cycle always runs whole."""
        return cycle == 0 or not deadline.expired

    def after_pairs() -> bool:
        recorder.add_pair_round()
        return time_left()

    def measure(case: Case) -> bool:
        figures = {}
        for variant in variants(case, workload):
            progress.activity = f"{variant} {case.series} of {format_size(case.size_bytes)}"
            if variant != CHECKED or meter.checked_calls_usable:
                latest, total = meter.measure(case, variant), totals[case, variant]
                total.merge(latest)
                figures[variant] = (latest.summary(), total.summary())
        return bool(coordinator.consult(figures, partial(record, case)))

    def record(case: Case, by_rank: list[Any]) -> bool:
        latest, total = (
            {how: [RankSummary(*own[how][which]) for own in by_rank] for how in by_rank[0]}
            for which in (0, 1)
        )
        recorder.add_case(case, latest, total)
        return time_left()

    for cycle in itertools.count():
        if workload.pairs:
            tester.run(survey, after_pairs)
        whole = all(map(measure, plan.cases))
        again = whole and coordinator.consult(None, lambda _: not deadline.expired)
        if not again or cycle + 1 == workload.run_cycles:
            break
    progress.activity = "shutdown"
    destroy_groups()
