"""The run from joining to the last cycle, as every rank's measuring thread sees it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import commcheck
from commcheck._base.deadline import Deadline
from commcheck._cli.bench.latencies import Latencies, RankSummary
from commcheck._cli.bench.measure import join, memory
from commcheck._cli.bench.measure.coordinator import Coordinator
from commcheck._cli.bench.measure.meter import Meter
from commcheck._cli.bench.measure.pairs import PairTester
from commcheck._cli.bench.measure.progress import RankProgress
from commcheck._cli.bench.measure.survey import Survey
from commcheck._cli.bench.measure.workspace import Workspace
from commcheck._cli.bench.options import BenchOptions, Workload
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import CHECKED, BenchPlan, Case, make_plan, variants
from commcheck._cli.bench.report.recorder import Recorder
from commcheck._cli.bench.results import BenchJob
from commcheck._cli.host import host_name
from commcheck._cli.numbers import format_size
from commcheck._comm import describe_route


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
    plan = make_plan(workload, placement.size, on_gpu)
    if not on_gpu:  # refused without waiting for the other ranks; `join` looks closer
        memory.require_host_room(plan, placement.local_size or 1, host_name())
    if placement.rank == 0:
        recorder.prepare(plan, placement, "nccl" if on_gpu else "gloo")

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
        job = BenchJob(
            placement.launcher, dist.get_backend(), route, join.versions(on_gpu), group.members
        )
        recorder.start(job, plan, survey.pairs if survey else None)

    space = Workspace(group)
    meter = Meter(workload, space, coordinator, progress, options.timeout)
    tester = PairTester(space, coordinator, progress, plan.pair_bytes, workload.check)
    deadline = Deadline(workload.duration or math.inf)
    _Cycles(workload, plan, coordinator, progress, recorder, meter, tester, survey, deadline).run()
    progress.activity = "shutdown"
    dist.destroy_process_group()


@dataclass
class _Cycles:
    workload: Workload
    plan: BenchPlan
    coordinator: Coordinator
    progress: RankProgress
    recorder: Recorder
    meter: Meter
    tester: PairTester
    survey: Survey | None
    deadline: Deadline
    _totals: dict[tuple[Case, str], Latencies] = field(
        default_factory=lambda: defaultdict(Latencies)
    )
    _completed: int = 0

    def run(self) -> None:
        limit = self.workload.run_cycles
        for _ in range(limit) if limit else itertools.count():
            if self.workload.pairs:
                self.tester.run(self.survey, self._after_pairs)
            if not all(map(self._measure, self.plan.cases)):
                return
            self._completed += 1
            if not self.coordinator.consult(None, lambda _: self._time_left()):
                return

    def _time_left(self) -> bool:
        """Rank 0's clock decides. The first cycle always runs whole."""
        return not (self._completed and self.deadline.expired)

    def _after_pairs(self) -> bool:
        self.recorder.add_pair_round()
        return self._time_left()

    def _measure(self, case: Case) -> bool:
        figures = {}
        for variant in variants(case, self.workload):
            self.progress.activity = f"{variant} {case.series} of {format_size(case.size_bytes)}"
            if variant == CHECKED and not self.meter.checked_calls_usable:
                continue
            latest, total = self.meter.measure(case, variant), self._totals[case, variant]
            total.merge(latest)
            figures[variant] = (latest.summary(), total.summary())
        return bool(self.coordinator.consult(figures, partial(self._record, case)))

    def _record(self, case: Case, figures_by_rank: list[Any]) -> bool:
        latest, total = (
            {
                variant: [RankSummary(*figures[variant][which]) for figures in figures_by_rank]
                for variant in figures_by_rank[0]
            }
            for which in (0, 1)
        )
        self.recorder.add_case(case, latest, total)
        return self._time_left()
