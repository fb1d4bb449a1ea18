"""Chooses a transport that involves a GPU, and returns it once every rank's is ready."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from commcheck import _torch
from commcheck._base import Deadline
from commcheck._buffers.cuda import Gpu, refuse_capture, torch_arrays, trusted_kernel, wait_for_gpu
from commcheck._comm import Call
from commcheck._protocol import NOBODY
from commcheck._transport.gpu.nccl import NcclTransport
from commcheck._transport.gpu.own_gpu import own_gpu
from commcheck._transport.gpu.staging import StagedOnGpu, StagedOnHost
from commcheck._transport.gpu.worker import GpuWorker
from commcheck._transport.interface import Hop, Meet, Transport
from commcheck._transport.plan import Plan

T = TypeVar("T")


def prepare_cuda(
    call: Call, plan: Plan, gpu: Gpu, allocate: Callable[[], list[Hop]], meet: Meet
) -> Transport:
    """For CUDA buffers."""
    backends = _torch.backend_names(call.comm.live_group())
    on_gloo = "cpu" in backends and backends.get("cuda", "gloo") == "gloo"
    worker = GpuWorker(call, gpu)

    def create() -> Transport:
        trusted_kernel(gpu.library, gpu.device, None)  # Its first use allocates and loads code.
        return (StagedOnHost if on_gloo else NcclTransport)(worker, plan, allocate())

    return worker.prepare(create, meet)


def prepare_staged(call: Call, plan: Plan, hops: list[Hop]) -> Transport:
    """For host buffers on a group that has no backend for them."""
    group = call.comm.live_group()
    if "cuda" not in (backends := _torch.backend_names(group)):
        raise TypeError(f"between hosts, the group needs a CPU or CUDA backend, not {backends}")
    device = own_gpu(group)
    gpu = Gpu(torch_arrays, device, torch.cuda.current_stream(device))
    refuse_capture(torch_arrays, device, torch_arrays.handle(gpu.stream))
    worker = GpuWorker(call, gpu)
    return worker.prepare(lambda: StagedOnGpu(worker, plan, hops), partial(call.step, "stage"))


def run_alone(call: Call, gpu: Gpu, allocate: Callable[[], T], meet: Meet) -> T:
    """A group of one rank moves nothing, and has no time-out unless the user set one."""
    meet(b"", NOBODY)
    with gpu.library.on_stream(gpu.device, gpu.stream):
        result = allocate()
        deadline = Deadline(call.remaining) if call.timeout else None
        wait_for_gpu(gpu.library.mark(gpu.device), gpu.device, deadline)
    return result


def run_on_gpu(call: Call, gpu: Gpu, work: Callable[[], T]) -> T:
    """Returns once every rank's GPU has finished what `work` queued."""
    meet = partial(call.step, "compute")
    if call.comm.size == 1:
        return run_alone(call, gpu, work, meet)
    worker = GpuWorker(call, gpu)

    def work_and_wait() -> T:
        result = work()
        worker.drain("this call's own kernels")
        return result

    return worker.prepare(work_and_wait, meet)
