"""CUDA events, on stand-ins: the GPU is a thread that runs queued steps, and NCCL is Gloo."""

import os
import queue
import re
import signal
import threading

import pytest
import torch
import torch.distributed as dist

from commcheck._guard.intercept import install
from commcheck._guard.stragglers import driver, gpu_timer
from commcheck._native.guard import State
from commcheck._torch.interception import kernels, plain_wait
from guard.helpers import ClaimsGpu, set_timings
from waiting import wait_for


class Gpu:
    """One stream, with torch's events and the driver's functions for them."""

    def __init__(self, on_current_stream=False):
        self.now = 1.0  # its own clock, which a busy machine does not disturb
        self.capturing = False
        self.relaxed = set()  # threads
        self.events = []
        self._steps = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                self.cuda_event = len(gpu.events) + 1
                gpu.events.append(self)

            def record(self, stream):
                assert not gpu.capturing, "this would have become part of the graph"
                self.time = None
                gpu.put(lambda: setattr(self, "time", gpu.now))

        vars(torch.cuda).update(
            Event=Event,
            current_stream=lambda device: None,
            device=lambda index: torch.no_grad(),
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: self.capturing,
        )
        driver.load = lambda: self
        self._pass_gloo_off_as_nccl(on_current_stream)

    def _pass_gloo_off_as_nccl(self, on_current_stream):
        """Nothing blocks the host. The GPUs meet at a call's launch, or else at its wait."""
        store = dist.PrefixStore("gpus", dist.distributed_c10d._get_default_store())
        peers = dist.ProcessGroupGloo(store, dist.get_rank(), dist.get_world_size())
        latest = dist.AllreduceOptions()
        latest.reduceOp = dist.ReduceOp.MAX
        read, learn = kernels.Reader.read, kernels._learn

        def meet():
            self.put(wait_for_last)

        def wait_for_last():
            plain_wait(peers.allreduce([now := torch.tensor([self.now])], latest))
            self.now = float(now) + 0.125

        def read_on_gpu(*arguments):
            call = read(*arguments)
            tensors = [each.as_subclass(ClaimsGpu) for each in call.inputs]
            return call._replace(inputs=tensors, outputs=tensors)

        def learn_on_stream(routes, key, plan, launch, *rest):
            return learn(routes, key, plan, lambda *args: meet() or launch(*args), *rest)

        kernels.Reader.read = read_on_gpu
        install.plain_wait = lambda work: on_current_stream or meet() or True
        if on_current_stream:
            kernels._learn, dist.Work.unbox = learn_on_stream, lambda boxed: None

    def put(self, step):
        self._steps.put(step)

    def compute(self, seconds):
        self.put(lambda: setattr(self, "now", self.now + seconds))

    def synchronize(self):
        self.put((done := threading.Event()).set)
        done.wait()

    def _run(self):
        while True:
            self._steps.get()()

    def cuCtxGetCurrent(self, context):
        return 0

    cuCtxSetCurrent = cuCtxGetCurrent

    def cuThreadExchangeStreamCaptureMode(self, mode):
        assert mode.contents.value == 2
        self.relaxed.add(threading.get_ident())
        return 0

    def cuEventQuery(self, handle):
        assert threading.get_ident() in self.relaxed, "this would have broken a capture"
        return 0 if self.events[handle.value - 1].time else 600

    def cuEventElapsedTime(self, milliseconds, first, second):
        times = [self.events[each.value - 1].time for each in (first, second)]
        milliseconds.contents.value = 1000 * (times[1] - times[0])
        return 0


def calls():
    return [each for each in install._guard.journal.latest(1000) if each.launched]


@pytest.mark.parametrize("on_current_stream", [False, True])
def test_a_slow_gpu_is_named_although_all_hosts_run_ahead(job, on_current_stream):
    def run(rank):
        gpu, gpu_timer._TIMED_A_SECOND = Gpu(on_current_stream), 1e6
        for step in range(50):
            gpu.compute(12 if rank else 10)
            dist.all_reduce(torch.ones(1))
            if step % 5 == 4:
                gpu.synchronize()
        wait_for(lambda: all(each.state is State.DONE and each.ended for each in calls()))
        assert len(calls()) == 50
        dist.destroy_process_group()

    job.run(run, 2)
    assert len(job.complaints) == 1
    assert re.search("rank 1 on .* is a straggler: .* for 2.0 s a step, 16% of", job.log)


def test_the_calls_of_ddp_are_seen_to_end(job):
    def run(rank):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        gpu, go = Gpu(), threading.Event()
        gpu.put(go.wait)
        model(torch.ones(4)).sum().backward()
        assert calls()[-1].state is State.UNSEEN
        go.set()
        wait_for(lambda: calls()[-1].state is State.DONE)

    job.run(run, 2)


def test_no_event_is_recorded_in_a_capture_and_few_behind_a_stuck_gpu(job):
    def run(rank):
        gpu, go = Gpu(), threading.Event()
        gpu.put(go.wait)
        gpu_timer._MOST_SPANS = gpu_timer._MOST_UNTIMED = 20
        work = dist.all_reduce(torch.ones(1), async_op=True)
        gpu.capturing = True
        work.wait()
        assert gpu.events == []
        gpu.capturing = False
        for _ in range(40):
            dist.all_reduce(torch.ones(1), async_op=True).wait()
        assert 20 <= len(gpu.events) <= 40
        go.set()
        gpu.synchronize()

    job.run(run, 2)
    assert job.complaints == []


def test_a_stall_names_the_rank_whose_gpu_has_not_reached_the_call(job):
    def run(rank):
        set_timings(stuck_on_gpu=0.2)
        gpu = Gpu(on_current_stream=True)
        if rank == 1:
            gpu.put(lambda: job.await_log("still waiting"))
        dist.all_reduce(torch.ones(1))
        gpu.synchronize()
        job.meet("done", range(2))

    job.run(run, 2, warn_after=2)
    assert re.search(r"all_reduce \(call 1\) .*: the GPU of rank 1 has not reached it", job.log)


def test_a_stall_names_a_frozen_rank(job):
    def run(rank):
        set_timings(stuck_on_gpu=0.2)
        gpu = Gpu(on_current_stream=True)
        job.meet("ready", range(2))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.all_reduce(torch.ones(1))
        if rank == 0:
            job.await_log("still waiting: .*rank 1")
            os.kill(job.pid(1), signal.SIGCONT)
        gpu.synchronize()
        job.meet("done", range(2))

    job.run(run, 2, warn_after=2)
