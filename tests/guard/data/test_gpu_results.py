"""When data mode reads a GPU's results. Gloo stands in for NCCL, and a slow pass for the kernel."""

import threading
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import commcheck
from commcheck import _torch
from commcheck._buffers.cuda import torch_arrays
from commcheck._guard.data import readings
from commcheck._guard.data.verdict import UNKNOWN
from commcheck._guard.intercept import install
from commcheck._native import sums
from commcheck._torch.interception import dispatch, premultiplier
from commcheck.testing import RanksFailed
from guard.helpers import ClaimsGpu, caught, group_on_unknown_backend
from settings import NCCL_PAIR, on
from transport.gpu.helpers import keep_busy
from waiting import wait_for


class Queued(ClaimsGpu):
    is_cuda = True

    def get_device(self):
        return 0


def pretend():
    """A group that passes for NCCL's, and a GPU that finishes nothing until it is `free`."""
    gpu = types.SimpleNamespace(free=threading.Event(), cuda_stream=1)

    def kernel(device, stream, scheme, spans):
        found = sums.summarize(scheme, spans)
        return types.SimpleNamespace(done=gpu.free.is_set, summaries=lambda: found)

    group = group_on_unknown_backend()
    _torch.backend_names = lambda group: {"cpu": "nccl"}
    _torch.timeout_of = lambda group, backend: 60.0
    readings.summary_kernel = lambda library, device: kernel
    torch_arrays.current_handle = lambda tensor: (0, gpu.cuda_stream)
    torch.cuda.current_stream = lambda device=None: gpu
    return group, gpu


def ones():
    return torch.ones(5000).as_subclass(Queued)


def judged(count):
    """For each of the first results that are posted, whether its sum is compared."""

    def posted():
        found = [e for e in install._guard.journal.latest(99) if e.description.sums]
        return len(found) >= count and sorted(found, key=lambda entry: entry.number)

    return [each.description.sums.tolerance != UNKNOWN.tolerance for each in wait_for(posted)]


def test_no_call_waits_for_the_gpu(job):
    def run(rank):
        group, gpu = pretend()
        dist.all_reduce(values := ones(), group=group)
        values.zero_()
        dist.all_reduce(values, group=group, async_op=True).wait()
        dist.all_reduce(values, group=group, async_op=True).get_future().wait()
        gpu.free.set()
        return judged(3)

    assert job.run(run, data=True) == [[True] * 3] * 2
    assert not job.complaints


def test_a_wrong_sum_is_raised_once_the_gpu_has_read_it(job):
    def run(rank):
        group, gpu = pretend()
        work = dist.reduce(values := ones(), 0, group=group, async_op=True)
        wait_for(work.is_completed)
        values.numpy()[4999] = 2.5
        work.wait()
        gpu.free.set()
        assert type(wait_for(lambda: caught(dist.barrier, group))) is commcheck.CorruptionError

    with pytest.raises(RanksFailed, match="status 1"):
        job.run(run, data=True)
    assert (
        "reduce (call 1 of group 1, ranks 0-1): the sum is corrupted in elements 4096-4999"
        in job.log
    )
    assert "Traceback" not in job.log


def test_a_result_that_the_program_may_have_changed_is_not_judged(job):
    def run(rank):
        group, gpu = pretend()
        work = dist.all_reduce(values := ones(), group=group, async_op=True)
        wait_for(work.is_completed)
        values.div_(2)
        work.wait()

        work = dist.all_reduce(values, group=group, async_op=True)
        work.wait()
        gpu.cuda_stream = 2
        work.wait()

        for work in [dist.all_reduce(values, group=group, async_op=True) for _ in range(2)]:
            work.wait()
        dist.all_reduce(values, group=group)
        gpu.free.set()
        return judged(5)

    assert job.run(run, data=True) == [[False] * 4 + [True]] * 2
    assert not job.complaints


def test_results_that_are_waited_for_in_cpp_or_together(job):
    def run(rank):
        group, _ = pretend()
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4), process_group=group)
        model(torch.randn(2, 4)).sum().backward()
        functional.all_reduce(torch.randn(9), "sum", group) + 0

        # Gloo cannot coalesce, so this stands in for the start and the end of it.
        steps = dispatch._coalescing[id(group)] = []
        tensors = [torch.randn(9), torch.randn(9)]
        works = [dist.all_reduce(each, group=group, async_op=True) for each in tensors]
        wait_for(works[0].is_completed)
        for step in dispatch._coalescing.pop(id(group)):
            step(works[1])
        works[1].wait()
        return len(steps), judged(4)

    assert job.run(run, data=True, preload=["torch._dynamo"]) == [(2, [True] * 4)] * 2
    assert not job.complaints


def test_the_factor_of_a_pre_scaled_sum_is_overheard(job):
    def run(rank):
        from commcheck._guard.intercept import data_mode

        heard = []
        data_mode.premultiplier = lambda: heard.append(premultiplier())
        for factor in (0.5, 0.25, 4.0, torch.ones(1)):  # Gloo refuses them all.
            with pytest.raises((RuntimeError, ValueError, TypeError)):
                dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(factor))
        return heard[1:]

    assert job.run(run, data=True) == [[0.25, 4.0, None]] * 2


@on(NCCL_PAIR)
def test_sums_on_a_real_gpu(setting):
    commcheck.guard(data=True)
    values = torch.randn(1 << 20, device="cuda")
    dist.all_reduce(values)  # NCCL builds its communicator, and the kernel is tested.
    dist.broadcast(values, 0)
    torch.cuda.synchronize()
    keep_busy(5)
    (busy := torch.cuda.Event()).record()
    dist.all_reduce(values, dist.ReduceOp.AVG)
    dist.all_reduce(values, async_op=True).wait()
    dist.all_reduce(values, async_op=True).get_future().wait()
    dist.reduce_scatter_tensor(values[: 1 << 19].clone(), values)
    dist.broadcast(values, 0)
    assert not busy.query()
    assert judged(5) == [True] * 5
    dist.barrier()
