"""What the bench decides about GPUs, with the CPU and written-out facts in their place."""

from types import SimpleNamespace

import pytest
import torch

from commcheck._cli.bench.findings import Abort
from commcheck._cli.bench.measure import join, memory, meter
from commcheck._cli.bench.measure.calls import TimedCall
from commcheck._cli.bench.options import parse_options
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import PLAIN, make_plan
from commcheck._cli.bench.report.nccl_format import NcclTestsPrinter
from commcheck._cli.bench.results import BenchJob, BenchReport, Member
from commcheck._torch import cuda

GIB = 1 << 30


def workload_and_plan(arguments):
    workload = parse_options(f"--collective all_reduce {arguments}".split()).workload
    return workload, make_plan(workload, 2, on_gpu=True)


def test_nccl_tests_device_is_each_processs_first_gpu():
    places = Placement("Slurm", 1, 2, 1, 2, "a", 1).split(2)
    hosts = ["a"] * 4
    assert [join.choose_gpu(None, place, hosts, 8) for place in places] == [2, 3]
    assert [join.choose_gpu(5, place, hosts, 8) for place in places] == [5, 6]
    with pytest.raises(Abort, match="asks for GPU 8, but a shows 8"):
        join.choose_gpu(7, places[1], hosts, 8)


def test_ranks_share_a_gpu_only_where_nccl_lets_them():
    def divide(size, *uses):
        members = [Member(rank, "a", 1, "cuda:0", "") for rank in range(2)]
        plan = workload_and_plan(f"-b {size} -e {size}")[1]
        return join.divide_gpus(plan, members, [join.GpuUse(*use, 6 * GIB) for use in uses])

    assert divide("1G", ("u", "", False), ("v", "", False)) == 6 * GIB
    assert divide("1M", ("u", "", True), ("u", "", True)) == 3 * GIB
    assert divide("1M", ("u", "a", False), ("u", "b", False)) == 3 * GIB
    with pytest.raises(Abort, match="ranks 0-1 share a GPU"):
        divide("1M", ("u", "", True), ("u", "", False))
    with pytest.raises(Abort, match="does not fit"):
        divide("1G", ("u", "", True), ("u", "", True))


def test_the_nccl_tests_format_shows_the_bus_id():
    gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=27, pci_device_id=0)
    workload, plan = workload_and_plan("")
    job = BenchJob("", "nccl", None, {}, [Member(0, "a", 1, "cuda:3", "H100", cuda.bus_id(gpu))])
    lines = []
    report = BenchReport("", job, vars(workload), [], None)
    NcclTestsPrinter(SimpleNamespace(print=lines.append), report, 1).header(plan)
    assert any(line.endswith("device  3 [0000:1b:00] H100") for line in lines)


@pytest.mark.parametrize(("size", "worst_us"), [("1M", 1000), ("1G", 1000), ("16G", 9000)])
def test_skew_after_a_barrier_is_timed_only_if_no_second_call_fits(monkeypatch, size, worst_us):
    gpu = SimpleNamespace(ms=0, skew=0, calls=0)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.ms = gpu.ms

        def elapsed_time(self, later):
            return later.ms - self.ms

    def call():
        gpu.ms, gpu.skew, gpu.calls = gpu.ms + gpu.skew + 1, 0, gpu.calls + 1

    def reset(buffers, size_bytes):
        assert (buffers + 2) * size_bytes <= group.gpu_room

    group = SimpleNamespace(on_gpu=True, gpu_room=80 * GIB, barrier=lambda: setattr(gpu, "skew", 8))
    builder = SimpleNamespace(prepare=lambda _: TimedCall(call, lambda _: 1))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(meter, "CallBuilder", lambda *_: builder)
    workload, plan = workload_and_plan(f"-b {size} -e {size} -n 20")
    memory.require_room(plan, group.gpu_room, 1, "")
    space, progress = (
        SimpleNamespace(group=group, reset=reset),
        SimpleNamespace(advance=lambda: None),
    )
    summary = (
        meter.Meter(workload, space, None, progress, 1).measure(plan.cases[0], PLAIN).summary()
    )
    assert (summary.iterations, summary.worst) == (20, worst_us)
    assert summary.wrong == gpu.calls  # so every call was verified
