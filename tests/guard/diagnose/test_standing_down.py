"""Where the guard cannot count calls it says so once, and the job runs on, in strict mode too."""

import pytest
import torch
import torch.distributed as dist

import commcheck
from guard.helpers import ClaimsGpu, caught, linger, set_timings, total

BOTH_MODES = pytest.mark.parametrize("strict", [False, True])


def unseen_by_the_guard(group):
    """As the replay of a CUDA graph is."""
    group._get_backend(torch.device("cpu")).allreduce([torch.ones(1)]).wait()


def go_on(group=None):
    totals = [total(group, length) for length in (2, 3, 4)]
    linger()
    return [*totals, total(group)]


@BOTH_MODES
def test_a_group_that_is_recorded_in_a_cuda_graph(job, strict):
    def run(rank):
        graphed, capturing = dist.new_group(), False
        torch.cuda.is_initialized = lambda: True
        torch.cuda.is_current_stream_capturing = lambda: capturing
        for step in range(3):  # The call is known from the warm-up.
            capturing = (rank, step) == (1, 2)
            dist.all_reduce(torch.ones(1).as_subclass(ClaimsGpu), group=graphed)
        capturing = False
        job.await_log("no longer checks")
        return go_on(graphed), type(caught(total, length=1 + rank))

    assert job.run(run, strict=strict) == [([2] * 4, commcheck.MismatchError)] * 2
    notice, _ = job.complaints
    assert "no longer checks the group of ranks 0-1: a CUDA graph" in notice


@BOTH_MODES
def test_calls_on_the_backend_object_by_some_ranks_only(job, strict):
    def run(rank):
        unseen_by_the_guard(dist.group.WORLD) if rank else total()
        return go_on()

    assert job.run(run, strict=strict) == [[2] * 4] * 2
    (notice,) = job.complaints
    assert "no longer checks the group of ranks 0-1: only some ranks make calls" in notice


def test_calls_on_the_backend_object_by_all_ranks_leave_the_group_checked(job):
    def run(rank):
        unseen_by_the_guard(dist.group.WORLD)
        return type(caught(total, length=1 + rank))

    assert job.run(run) == [commcheck.MismatchError] * 2


@BOTH_MODES
def test_a_failure_of_the_guards_own(job, strict):
    class Unreadable(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        stride = None

    def run(rank):
        values = torch.ones(1)
        dist.all_reduce(values.as_subclass(Unreadable) if rank else values)
        return [int(values), *go_on()]

    assert job.run(run, strict=strict) == [[2] * 5] * 2
    (notice,) = job.complaints
    assert "stands down, and the job runs on: the guard of rank 1 has failed" in notice
    assert "TypeError" in job.log


@BOTH_MODES
def test_guards_that_start_at_different_points(job, strict):
    def run(rank):
        set_timings(unguarded_ranks=0.1)
        if rank == 0:
            commcheck.guard(strict=strict)
        job.init()
        total()
        linger()
        set_timings(unguarded_ranks=60)
        commcheck.guard(strict=strict)
        return go_on()

    assert job.run(run, init=False) == [[2] * 4] * 2
    (notice,) = job.complaints
    assert "stands down: the ranks started their guards at different points" in notice


@pytest.mark.parametrize("coalesced", [True, False])
def test_data_mode_reads_no_buffer_of_a_call_that_is_being_coalesced(job, coalesced):
    """On NCCL it runs later, after the calls before it. Here it waits for its receiver."""

    def run(rank):
        dist.ProcessGroup._start_coalescing = dist.ProcessGroup._end_coalescing = lambda *_: None
        commcheck.guard(data=True)
        job.init()
        values, world = torch.zeros(4), dist.group.WORLD
        if rank == 1:
            job.await_marks("filled")
        if coalesced:
            world._start_coalescing(values.device)
        work = dist.broadcast(values, 0, async_op=True)
        world._end_coalescing(values.device)
        if rank == 0:
            values.fill_(7)
            job.mark("filled")
        error = caught(work.wait) or caught(go_on)
        return values.tolist() if coalesced else error

    results = job.run(run, init=False, may_die=[] if coalesced else [0, 1])
    assert results == [[7] * 4] * 2 or not coalesced
    assert ("CorruptionError" in job.log) != coalesced


def test_the_first_use_of_another_device_does_not_clear_a_fault(job):
    def run(rank):
        first = caught(total, length=1 + rank)
        second = caught(dist.all_reduce, torch.ones(1).as_subclass(ClaimsGpu))
        assert isinstance(second, commcheck.MismatchError)
        assert str(second) == str(first)

    job.run(run)


def test_data_mode_on_some_ranks_only(job):
    def run(rank):
        commcheck.guard(strict=True, data=rank == 0)
        job.init()
        return go_on()

    assert job.run(run, init=False) == [[2] * 4] * 2
    (notice,) = job.complaints
    assert "no longer checks payloads: data mode is off on rank 1" in notice
