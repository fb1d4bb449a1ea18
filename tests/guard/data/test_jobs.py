"""Data mode on real ranks: healthy reductions pass, and damage on a wire is named."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

import commcheck
import features
import netns
from commcheck import _torch
from commcheck._guard.data.verdict import UNKNOWN
from commcheck._guard.intercept import install
from commcheck.testing import RanksFailed
from guard.helpers import caught, start_guard
from waiting import wait_for


def judged():
    """Whether the last call's result has been read, and its sum is being compared."""
    journal = install._guard.journal
    call = next(e for e in reversed(journal.latest(8)) if e.sequence.calls is e.sequence)
    found = journal.find(journal.digests_of(call.sequence).base + call.number)
    return bool(found) and found.description.sums.tolerance != UNKNOWN.tolerance


def reductions(values, size):
    """Each way to add `values` up, as a function that returns what it has got."""

    def part():
        return values.new_empty(len(values) // size)

    def run(call, *tensors, how, **options):
        work = call(*tensors, async_op=how != "sync", **options)
        if work:
            (work.get_future() if how == "future" else work).wait()
        return tensors[0][0] if isinstance(tensors[0], list) else tensors[0]

    def coalesced():
        with dist._coalescing_manager(async_ops=True) as manager:
            for each in (copies := [values.clone(), values[:5].clone()]):
                dist.all_reduce(each)
        manager.wait()
        return copies[0]

    def scattered_together():
        with dist._coalescing_manager():
            for each in (parts := [part(), part()]):
                dist.reduce_scatter_tensor(each, values)
        return parts[0]

    ways = {
        "coalesced": coalesced,
        "coalesced reduce_scatter": scattered_together,
        "future": lambda: run(dist.all_reduce, values.clone(), how="future"),
        "functional all_reduce": lambda: functional.all_reduce(values, "sum", dist.group.WORLD) + 0,
        "functional reduce_scatter": lambda: functional.reduce_scatter_tensor(
            values, "sum", 0, dist.group.WORLD
        )
        + 0,
    }
    for how in ("sync", "async"):
        ways |= {
            f"{how} all_reduce": lambda how=how: run(dist.all_reduce, values.clone(), how=how),
            f"{how} reduce": lambda how=how: run(dist.reduce, values.clone(), how=how, dst=1),
            f"{how} tensor": lambda how=how: run(
                dist.reduce_scatter_tensor, part(), values, how=how
            ),
            f"{how} list": lambda how=how: run(
                dist.reduce_scatter, part(), list(values.chunk(size)), how=how
            ),
        }
    return {
        n: way for n, way in ways.items() if "list" not in n or features.gloo_has("reduce_scatter")
    }


@pytest.mark.parametrize("hosts", [1, 2])
def test_every_healthy_reduction_is_judged_and_passes(job, hosts):
    def run(rank):
        torch.manual_seed(rank)
        for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int8):
            for name, reduce in reductions((torch.randn(9003) * 50).to(dtype), 3).items():
                reduce().zero_()  # The program may use the result at once.
                assert judged(), (name, dtype)
        for call, shape in ((dist.all_reduce, ()), (dist.reduce_scatter_tensor, (torch.ones(2),))):
            op = dist.ReduceOp.AVG if features.gloo_has("avg") else dist.ReduceOp.SUM
            call(*shape, torch.randn(6), op=op)
            assert judged()
        dist.all_reduce(torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
        assert judged()
        dist.all_reduce(torch.tensor([torch.inf, rank]), dist.ReduceOp.MIN)
        dist.all_reduce(torch.eye(3).to_sparse())
        dist.all_reduce(torch.ones(0))

    job.run(run, 3, data=True, hosts=hosts)
    assert not job.complaints


def test_other_reductions_near_ddps_are_not_taken_for_sums(job):
    """Up to torch 2.8 the guard cannot read a call's reduction, and has to infer it."""

    def run(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
        group, greatest = dist.group.WORLD, []

        def reduce_in_every_way(_):
            first, second = torch.full((2, 9), rank + 1.0)
            dist.all_reduce(first, dist.ReduceOp.MAX)
            group.allreduce([second], dist.ReduceOp.MAX).wait()
            third = functional.all_reduce(torch.full((9,), rank + 1.0), "max", group) + 0
            greatest.append([each[0].item() for each in (first, second, third)])

        model.module.weight.register_post_accumulate_grad_hook(reduce_in_every_way)
        for _ in range(3):
            model(torch.randn(2, 4)).sum().backward()
        dist.all_reduce(torch.ones(1))
        assert judged()
        return greatest

    assert job.run(run, data=True, preload=["torch._dynamo"]) == [[[2, 2, 2]] * 3] * 2
    assert not job.complaints


def test_an_average_that_gloo_only_sums_is_a_warning_and_no_corruption(job):
    def run(rank):
        dist.reduce_scatter_tensor(part := torch.empty(2), torch.ones(4), dist.ReduceOp.AVG)
        assert judged()
        if part[0] == 2:
            job.await_log("asks for AVG, but returns the sum")
        return part[0].item()

    first, second = job.run(run, data=True)
    assert first == second == (2 if _torch.gloo.only_sums("reduce_scatter_tensor") else 1)
    assert job.log.count("commcheck guard") == first - 1


def test_calls_that_race_for_one_tensor_are_not_judged(job):
    def run(rank):
        values = torch.ones(100_000)
        if rank:
            job.await_marks("launched")
        works = [dist.all_reduce(values, async_op=True) for _ in range(4)]
        job.mark("launched")
        for work in works:
            work.wait()
        dist.all_reduce(values)
        assert judged()

    job.run(run, data=True)
    assert not job.complaints


def errors_with_a_flip(program, tmp_path):
    """Each rank's error, once a float32 1.0 on its way from rank 0 has grown by half."""

    def run(rank):
        start_guard(data=True)

        def until_it_raises():
            program(rank)
            wait_for(lambda: dist.barrier() and False)

        error = caught(until_it_raises)
        assert isinstance(error, commcheck.CorruptionError), error
        (tmp_path / str(rank)).write_text(str(error))

    with netns.Network(2) as net:
        net.flip_bit(*net.hosts)
        with contextlib.suppress(RanksFailed):  # A wrong value may have been used.
            net.run(run, 2, preload=["torch._dynamo", "torch.distributed.fsdp"])
        assert net.flips() == 1
    first, second = ((tmp_path / rank).read_text() for rank in "01")
    assert first == second
    return first


@pytest.mark.parametrize(
    "way", ["sync reduce", "async all_reduce", "coalesced", "functional reduce_scatter"]
)
def test_a_bit_that_flips_before_the_sum(way, tmp_path):
    def program(rank):
        reductions(torch.ones(8192), 2)[way]()

    assert re.search(
        r"the sum is corrupted in elements \d+-\d+ of 819\d", errors_with_a_flip(program, tmp_path)
    )


class Slopes(nn.Module):
    """Each gradient is the slope that it is given."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.zeros(2, 8192)) for _ in range(2))

    def forward(self, slope):
        return (self.first * slope).sum() + (self.second * slope).sum()


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP", "fully_shard"])
def test_a_bit_that_flips_during_training_is_named_by_its_parameter(wrapper, tmp_path):
    if wrapper == "fully_shard":
        features.require(features.find_fully_shard(), "fully_shard on the CPU")

    def program(rank):
        from torch.distributed import fsdp

        model = Slopes()
        if wrapper == "DDP":
            model = nn.parallel.DistributedDataParallel(model)
        elif wrapper == "FSDP":
            model = fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        else:
            features.fully_shard(model, features.cpu_mesh(2))
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        # Only rank 0's gradients of the third step read 1.0 on the wire. Some wrappers halve them.
        for slope in (0.3, 0.7, 1.0 if wrapper == "fully_shard" else 2.0, 0.3):
            optimizer.zero_grad()
            model(slope + 5 * rank).backward()
            optimizer.step()

    text = errors_with_a_flip(program, tmp_path)
    found = re.search(r"sum is corrupted in elements (\d+)-\d+ of 32768, which hold (\w+)\n", text)
    assert found, text
    order = {"DDP": "2211", "FSDP": "1122", "fully_shard": "1212"}[wrapper]
    assert found[2] == {"1": "first", "2": "second"}[order[int(found[1]) // 8192]]
