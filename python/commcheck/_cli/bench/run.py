"""The run from joining to the last cycle, as every rank's measuring thread sees it."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import commcheck
from commcheck._cli.bench import join, memory
from commcheck._cli.bench.channel import Channel
from commcheck._cli.bench.measure import Meter
from commcheck._cli.bench.options import Options, Workload
from commcheck._cli.bench.pairs import PairTester
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import CHECKED, Case, Plan, make_plan, variants
from commcheck._cli.bench.pulse import Pulse
from commcheck._cli.bench.recorder import Recorder
from commcheck._cli.bench.report import Job
from commcheck._cli.bench.survey import Survey
from commcheck._cli.bench.tally import Summary, Tally
from commcheck._cli.bench.watchdog import Watchdog
from commcheck._cli.bench.workspace import Workspace
from commcheck._cli.host import host_name
from commcheck._cli.numbers import format_size
from commcheck._comm import describe_route


def run(
    options: Options, place: Placement, pulse: Pulse, watchdog: Watchdog, recorder: Recorder
) -> None:
    workload = options.workload
    torch.set_num_threads(1)  # idle OpenMP threads spin, and would disturb the next timed call
    on_gpu = join.usable_gpus(workload) > 0
    plan = make_plan(workload, place.size, on_gpu)
    if not on_gpu:  # refused without waiting for the other ranks; `join` looks closer
        memory.require_host_room(plan, place.local_size or 1, host_name())
    if place.rank == 0:
        recorder.prepare(plan, place, "nccl" if on_gpu else "gloo")

    own_store, group_store = watchdog.stores()
    channel = Channel(own_store, place, pulse.align)
    team = join.join(options, plan, place, channel, group_store)
    route = None
    if any(CHECKED in variants(case, workload) for case in plan.cases):
        commcheck.safe_barrier(timeout=2 * options.timeout)
        route = describe_route()
    survey = None
    if team.rank == 0:
        if workload.pairs:
            survey = Survey(team.members, plan.pair_bytes, options.slow_below)
        job = Job(place.launcher, dist.get_backend(), route, join.versions(on_gpu), team.members)
        recorder.start(job, plan, survey)

    space = Workspace(team)
    meter = Meter(workload, space, channel, pulse, options.timeout)
    tester = PairTester(space, channel, pulse, plan.pair_bytes, workload.check)
    _Cycles(workload, plan, channel, pulse, recorder, meter, tester, survey).run()
    pulse.activity = "shutdown"
    dist.destroy_process_group()


@dataclass
class _Cycles:
    workload: Workload
    plan: Plan
    channel: Channel
    pulse: Pulse
    recorder: Recorder
    meter: Meter
    tester: PairTester
    survey: Survey | None
    _totals: dict[tuple[Case, str], Tally] = field(default_factory=lambda: defaultdict(Tally))
    _started: float = field(default_factory=time.monotonic)
    _completed: int = 0

    def run(self) -> None:
        limit = self.workload.run_cycles
        for _ in range(limit) if limit else itertools.count():
            if self.workload.pairs:
                self.tester.run(self.survey, self._after_pairs)
            if not all(map(self._measure, self.plan.cases)):
                return
            self._completed += 1
            if not self.channel.consult(None, lambda _: self._time_left()):
                return

    def _time_left(self) -> bool:
        """Rank 0's clock decides. The first cycle always runs whole."""
        duration = self.workload.duration
        return not (duration and self._completed and time.monotonic() - self._started >= duration)

    def _after_pairs(self) -> bool:
        self.recorder.add_pair_round()
        return self._time_left()

    def _measure(self, case: Case) -> bool:
        figures = {}
        for variant in variants(case, self.workload):
            self.pulse.activity = f"{variant} {case.series} of {format_size(case.size_bytes)}"
            if variant == CHECKED and not self.meter.checked_calls_usable:
                continue
            latest, total = self.meter.measure(case, variant), self._totals[case, variant]
            total.merge(latest)
            figures[variant] = (latest.summary(), total.summary())
        return bool(self.channel.consult(figures, partial(self._record, case)))

    def _record(self, case: Case, figures_by_rank: list[Any]) -> bool:
        latest, total = (
            {
                variant: [Summary(*figures[variant][which]) for figures in figures_by_rank]
                for variant in figures_by_rank[0]
            }
            for which in (0, 1)
        )
        self.recorder.add_case(case, latest, total)
        return self._time_left()
