"""Equal calls that carry different things."""

import re
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import commcheck
import features
from guard.faults import FAULTS, SIZE
from guard.helpers import caught
from guard.intercept import frameworks
from waiting import wait_for


class Pair(nn.Module):
    def __init__(self, registered="ab", run="ab"):
        super().__init__()
        for name in registered:
            self.add_module(name, nn.Linear(4, 4))
        self.order = run

    def forward(self, batch):
        for name in self.order:
            batch = getattr(self, name)(batch)
        return batch


def test_buffers_in_another_order_are_an_error_between_hosts(job):
    def run(rank):
        return caught(FAULTS["buffer_order"].program, rank)

    errors = job.run(
        run, SIZE, hosts=SIZE, strict=True, may_die=range(SIZE), preload=["torch._dynamo"]
    )
    assert re.search(FAULTS["buffer_order"].cause, job.log), errors


def test_fsdp_layers_that_run_in_another_order_are_an_error(job):
    def run(rank):
        model, mesh = Pair(run="ba" if rank else "ab"), features.cpu_mesh(2)
        for each in (model.a, model.b, model):
            features.fully_shard(each, mesh)
        return caught(model, torch.ones(4))

    for error in job.run(run, strict=True, preload=["torch.distributed.fsdp"]):
        assert isinstance(error, commcheck.MismatchError)
        assert re.search(r"rank 0 +has a.weight\n +rank 1 +has b.weight", str(error)), error


def test_labels_that_cross_are_one_warning_for_each_place(job):
    def mean(value):
        dist.all_reduce(total := torch.tensor(value))
        return total

    def run(rank):
        order = slice(None, None, -1 if rank == 1 else 1)
        FAULTS["metric_order"].program(rank)
        sums = {f"class{number}": 1.0 for number in range(4)}
        for _, name in list(enumerate(sums))[order]:
            mean(sums[name])
        job.await_log("'class")
        for _role in ["tensor", "data"][order]:
            dist.new_group()
        job.await_log("new_group")
        model = Pair()
        (model.a if rank == 1 else model.b).requires_grad_(False)
        model = DistributedDataParallel(model)
        model(torch.ones(4)).sum().backward()
        job.await_log(r"other parameters or buffers on rank 1\n.*has a.weight\n.*has b.weight")

    job.run(run, SIZE, hosts=2, preload=["torch._dynamo"])
    assert re.search(FAULTS["metric_order"].cause, job.log)
    assert len(job.complaints) == 4


def test_a_plain_broadcast_that_meets_the_sizes_of_objects(job):
    def run(rank):
        if rank == 0:
            dist.broadcast_object_list([None], 0)
        else:
            dist.broadcast(size := torch.zeros(1, dtype=torch.int64), 0)
            dist.broadcast(torch.zeros(int(size), dtype=torch.uint8), 0)
        job.await_log("a part of broadcast_object on rank 0 met a plain tensor on rank 1")

    job.run(run)


def test_roles_and_wrappers_are_no_fault(job):
    def run(rank):
        tied = {"embedding" if rank else "head": torch.ones(2), f"rank{rank}": torch.ones(2)}
        for name in tied:
            dist.all_reduce(tied[name])
        ends = {"sent": torch.ones(2), "received": torch.ones(2)}
        for root in range(2):
            dist.broadcast(ends["sent" if rank == root else "received"], root)
        for model in (
            nn.Sequential(Pair()) if rank else Pair(),
            Pair(*["cd" if rank else "ab"] * 2),
        ):
            wrapped = DistributedDataParallel(model)
            wrapped(torch.ones(4)).sum().backward()
        # Reading this frame's variables has kept none of them alive.
        gone = weakref.ref(ends["sent"])
        del ends
        dist.barrier()
        wait_for(lambda: gone() is None)

    job.run(run, preload=["torch._dynamo"])
    assert not job.complaints


def test_errors_show_the_parameters_and_where_the_group_was_made(job):
    def run(rank):
        group = dist.new_group()
        model = DistributedDataParallel(Pair(), process_group=group)
        if rank == 0:
            return caught(lambda: model(torch.ones(4)).sum().backward())
        return caught(dist.barrier, group)

    error = str(job.run(run, preload=["torch._dynamo"])[1])
    assert re.search(r"for a.weight, a.bias and 2 more on the group made at test_labels.py:", error)


def test_metrics_are_named_under_lightning_and_torchmetrics(job, tmp_path):
    def run(rank):
        import torchmetrics

        names = ["accuracy", "loss"][:: -1 if rank else 1]
        frameworks.lightning(rank, 2, tmp_path / "logs", names)
        job.await_log("'(accuracy|loss)' on rank 0 met '(accuracy|loss)' on rank 1")
        metric = torchmetrics.MaxMetric() if rank else torchmetrics.MinMetric()
        metric.update(1.0)
        metric.compute()
        job.await_log("'MinMetric' on rank 0 met 'MaxMetric' on rank 1")
        both = torchmetrics.MetricCollection(
            [torchmetrics.MinMetric(), torchmetrics.MaxMetric()][:: -1 if rank else 1]
        )
        both.update(1.0)
        both.compute()
        job.await_log("_compute_and_reduce.* for M..Metric")

    job.run(run, hosts=2, timeout=170, preload=["torch._dynamo", "lightning"])


def test_an_adapter_stands_down_on_a_release_that_it_does_not_understand(job):
    def run(rank):
        for _ in range(2):
            model = DistributedDataParallel(Pair())
            model(torch.ones(4)).sum().backward()
            if "_get_zeros_like_grad_buckets" in vars(dist.Reducer):
                del dist.Reducer._get_zeros_like_grad_buckets
        return caught(dist.all_reduce, torch.ones(1 + rank))

    assert isinstance(
        job.run(run, strict=True, preload=["torch._dynamo"])[0], commcheck.MismatchError
    )
    assert job.log.count("does not understand DDP") == 1
