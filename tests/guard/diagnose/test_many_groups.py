"""A job that makes, fails and destroys groups: the past neither piles up nor gets the blame."""

import gc
import os
import signal
import threading

import psutil
import pytest
import torch
import torch.distributed as dist

import commcheck
import strikes
from commcheck import _torch
from commcheck._guard.intercept import install
from commcheck._guard.model import retirement
from guard.helpers import caught, set_timings, total
from waiting import wait_for


def fail_alone(job, rank, group):
    """Rank 0's call times out, and stays in Gloo."""
    job.meet("connected", range(2))
    if rank == 0:
        assert caught(total, group).ranks == (1,)
    job.meet("failed", range(2))


def churn(count):
    """Returns once the guard has forgotten all groups that are freed."""
    retirement.KEPT_GROUPS = 0
    for _ in range(count):
        total(group := dist.new_group())
        backend = _torch.backend(group, "cpu")  # see `destroy_groups`
        dist.destroy_process_group(group)
        del group, backend
    wait_for(lambda: not install._guard.coverage.retirement.freed)


def test_a_call_that_has_raised_is_no_wait(job):
    def run(rank):
        fail_alone(job, rank, dist.new_group())
        if rank == 1:
            error = caught(total)
            job.mark("raised")
            return error
        future = torch.futures.Future()  # where a collective might be waited for
        threading.Thread(target=lambda: future.set_result(job.await_marks("raised"))).start()
        return future.wait()

    assert job.run(run, limit=1.5)[1].ranks == (0,)
    assert "deadlock" not in job.log


def test_the_backends_later_error_for_it_is_no_wait_either(job):
    def run(rank):
        fail_alone(job, rank, group := dist.new_group())
        error = None
        if rank == 1:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            dist.destroy_process_group(group)
            del group
            error = caught(work.wait)
        job.meet("raised", range(2))
        return error

    assert job.run(run, limit=1.5)[1].ranks == (0,)
    assert "deadlock" not in job.log


def test_a_fault_that_the_job_has_left_behind_does_not_explain_a_death(job):
    def run(rank):
        group = dist.new_group()
        job.meet("connected", range(3))
        assert caught(total, group, length=1 + (rank == 1)).ranks == (1,)
        total()
        job.meet("recovered", range(3))
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        error = caught(total)
        job.meet("raised", range(2))
        return type(error), error.ranks

    assert job.run(run, 3, may_die=[2])[:2] == [(commcheck.MissingRankError, (2,))] * 2


@pytest.mark.parametrize("data", [False, True])
def test_failed_groups_leave_nothing_once_they_are_destroyed(job, data):
    def fail(rank, trial):
        group = dist.new_group()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        job.meet(f"launched-{trial}", range(2))
        error = caught(work.wait) if rank == 0 else caught(total, group, length=2)
        job.meet(f"raised-{trial}", range(2))
        dist.destroy_process_group(group)
        error.__traceback__ = None  # it has the group
        return type(error)

    def run(rank):
        def held():
            guard = install._guard
            tables = guard.journal.sequences, guard.faults.lasting, guard.works.followed
            return [*map(len, [*tables, guard.made_at]), psutil.Process().num_fds()]

        set_timings(work_handover=0.1)
        churn(1)
        before = held()
        errors = {fail(rank, trial) for trial in range(6)}
        wait_for(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
        job.meet("freed", range(2))
        return errors, total()

    assert job.run(run, data=data) == [({commcheck.MismatchError}, 2)] * 2


def test_a_rank_is_not_absent_from_a_group_that_it_has_forgotten(job):
    def run(rank):
        group = dist.new_group()
        job.meet("connected", range(2))
        if rank == 1:
            set_timings(work_handover=0.1)
            dist.isend(torch.ones(1), 0, group)
            wait_for(lambda: not install._guard.works.followed)
            dist.destroy_process_group(group)
            group = None
        churn(1)
        job.meet("forgotten", range(2))
        error = group and caught(dist.recv, torch.ones(1), 1, group)
        job.meet("raised", range(2))
        return type(error)

    assert job.run(run)[0] is RuntimeError  # Gloo's own


def test_an_older_group_is_still_checked_from_its_first_call(job):
    def run(rank):
        group = dist.new_group()
        churn(2)
        fail_alone(job, rank, group)

    job.run(run, limit=1.5)
    assert "no longer checks" not in job.log


def test_starting_anew_after_each_failure_leaves_no_shared_memory(job):
    def run(rank):
        gc.disable()
        for stage in range(3):
            assert isinstance(caught(total, length=1 + rank), commcheck.MismatchError)
            job.meet(f"raised-{stage}", range(2))
            dist.destroy_process_group()
            store = dist.FileStore(str(job.directory / f"store-{stage}"), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        return total(), len(list(strikes.segments()))

    assert job.run(run) == [(2, 1)] * 2
