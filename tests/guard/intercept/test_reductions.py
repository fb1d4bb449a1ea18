"""Up to torch 2.8 the guard learns a call's reduction from its caller."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

import commcheck
from commcheck.testing import RanksFailed
from guard.helpers import caught, start_guard
from waiting import wait_for


def as_options(values, op):
    options = dist.AllreduceOptions()
    options.reduceOp = op
    return dist.group.WORLD.allreduce([values], opts=options).wait()


WAYS = {
    "argument": lambda values, op: dist.group.WORLD.allreduce([values], op).wait(),
    "keyword": lambda values, op: dist.group.WORLD.allreduce(values, op=dist.ReduceOp(op)).wait(),
    "options": as_options,
    "functional": lambda values, op: (
        functional.all_reduce(values, op.name.lower(), dist.group.WORLD) + 0
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_reductions_that_differ_are_a_mismatch(way, job):
    def run(rank):
        def until_it_raises():
            WAYS[way](torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])
            wait_for(lambda: dist.barrier() and False)

        caught(until_it_raises)
        job.await_log("reduction=MAX")

    with contextlib.suppress(RanksFailed):  # A wrong value may have been used.
        job.run(run, preload=["torch._dynamo"])
    assert "MismatchError: all_reduce (call 1): rank 1 disagrees on the reduction" in job.log
    assert "reduction=SUM" in job.log and "reduction=MAX" in job.log


def test_a_method_that_was_bound_before_the_guard_is_not_taken_for_ddps(job):
    def run(rank):
        job.init()
        all_reduce, greatest = dist.group.WORLD.allreduce, torch.full((8,), rank + 1.0)
        start_guard(data=True, strict=True)
        weight = torch.ones(4, requires_grad=True)

        def hook(_):
            all_reduce([greatest], dist.ReduceOp.MAX).wait()

        weight.register_post_accumulate_grad_hook(hook)
        weight.sum().backward()
        commcheck.safe_barrier()
        return greatest[0].item()

    assert job.run(run, init=False) == [2, 2]
    assert not job.complaints


def test_a_subclass_of_process_group_keeps_its_inherited_reductions(job):
    def run(rank):
        from commcheck._torch.interception import premultiplier

        class Inheriting(dist.ProcessGroup):
            pass

        class Overriding(dist.ProcessGroup):
            def allreduce(self, *arguments):
                return super().allreduce(*arguments)

        premultiplier()  # which wraps the methods on every release
        cpu, totals = torch.device("cpu"), []
        for kind in Inheriting, Overriding:
            group, backend = kind(rank, 2), dist.new_group()._get_backend(cpu)
            group._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, backend)
            group.allreduce([total := torch.ones(1)]).wait()
            totals.append(total.item())
        return totals

    assert job.run(run) == [[2, 2]] * 2
