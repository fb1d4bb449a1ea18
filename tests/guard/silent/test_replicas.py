"""Replicas that drift apart are named, and those that differ by design are not."""

import contextlib
import copy
import gc
import itertools
import random
import re
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import features
from commcheck._guard.replicas.checksums import sum_of_words
from commcheck._guard.replicas.replica import next_due
from guard.faults import FAULTS, SIZE
from guard.intercept.healthy import network

PRELOAD = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.optim"]


def train(model, steps=5, optimizer=None, context=contextlib.nullcontext, after=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(steps):
        model.zero_grad()
        with context():
            model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        if after:
            after(step)


def warnings_of(job):
    return re.split(r"(?m)^\[.*?\] ", job.log)


def test_each_cause_of_drift_is_named_once(job):
    names = ["bypassed_ddp", "unequal_initial_weights", "other_learning_rate", "miscalculated_step"]
    if not features.INIT_SYNC:
        names.remove("unequal_initial_weights")
    results = job.run(
        lambda rank: [FAULTS[name].program(rank) for name in names], SIZE, hosts=2, preload=PRELOAD
    )
    assert not any(results[0])
    assert len(job.complaints) == len(names)
    for name in names:
        assert any(re.search(FAULTS[name].cause, each) for each in warnings_of(job)), name


def test_steps_that_only_some_ranks_take_or_that_are_never_averaged(job):
    def run(rank):
        model = DistributedDataParallel(network())
        train(model, context=model.no_sync)
        model = DistributedDataParallel(nn.Linear(4, 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            model(torch.ones(4)).sum().backward()
            if rank == 0:
                optimizer.step()

    job.run(run, preload=PRELOAD, store="rank0")
    assert len(job.complaints) == 2
    assert "outside no_sync()" in job.log and "No optimizer has stepped on rank 1" in job.log


def local_sgd_by_torch(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, (alone, _) = DistributedDataParallel(network()), dist.new_subgroups(1)
    model.register_comm_hook(local.PostLocalSGDState(None, alone, 2), local.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), lr=0.01)
    train(model, 9, PostLocalSGDOptimizer(inner, PeriodicModelAverager(4, 2)))


def local_sgd_by_hand(rank):
    def average(step):
        for each in model.parameters() if step % 4 == 3 else ():
            dist.all_reduce(each.data)
            each.data /= 2

    model = DistributedDataParallel(network())
    train(model, 10, context=model.no_sync, after=average)
    model = DistributedDataParallel(network())
    train(model.module, 42, after=average)


def uneven_inputs(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        with model.join():
            train(model, 2 + 3 * rank, optimizer)


def ignored_and_frozen_parameters(rank):
    layers = network()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layers, ["0.weight"])
    layers[3].bias.requires_grad_(False)
    model = DistributedDataParallel(layers)
    layers[3].bias += rank
    train(model)


def sharded_optimizers(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def share(step):
        for owner, each in enumerate(model.parameters()):
            dist.broadcast(each.data, owner % 2)

    model = DistributedDataParallel(network())
    train(model, 5, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))
    model = DistributedDataParallel(network())
    train(model, 5, torch.optim.SGD(list(model.parameters())[rank::2], lr=0.01), after=share)


def changes_on_one_rank_after_training(rank):
    def load(layers):
        layers.load_state_dict(network().state_dict())

    def copy_data(layers):
        for each in layers.parameters():
            each.data.mul_(0.99)

    for change in (load, copy_data, nn.Module.half, lambda m: nn.init.ones_(m[3].weight), train):
        train(model := DistributedDataParallel(network()))
        if rank == 0:
            change(model.module)


def a_copy_and_an_empty_step_on_one_rank(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if rank == 0:
        copy.deepcopy(model)
        optimizer.step()
    train(model, 9, optimizer)


def a_compiled_optimizer(rank):
    model = DistributedDataParallel(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train(model, 1, optimizer)
    hook = next(
        iter(torch.optim.Optimizer.step.__globals__["_global_optimizer_pre_hooks"].values())
    )
    torch.compile(lambda x: hook(optimizer) or x + 1, backend="eager", fullgraph=True)(
        torch.ones(1)
    )
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    train(model, 3, optimizer)


def nothing_is_kept_alive(rank):
    train(model := DistributedDataParallel(network()))
    weight = model.module[0].weight
    assert not weakref.getweakrefs(weight)  # or `swap_tensors` would refuse it
    weight = weakref.ref(weight)
    del model
    gc.collect()
    assert weight() is None


def test_replicas_that_may_differ_are_left_alone(job):
    programs = [
        *(local_sgd_by_torch, local_sgd_by_hand, uneven_inputs, ignored_and_frozen_parameters),
        *(sharded_optimizers, changes_on_one_rank_after_training, a_compiled_optimizer),
        *(a_copy_and_an_empty_step_on_one_rank, nothing_is_kept_alive),
    ]
    job.run(lambda rank: [each(rank) for each in programs], preload=PRELOAD, timeout=170)
    assert not job.complaints


def test_only_the_replicated_dimension_of_a_mesh_is_compared(job):
    def run(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
        from torch.distributed.tensor import parallel

        def layers():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))

        def flat():
            options = {"device_mesh": mesh, "device_id": torch.device("cpu")}
            hybrid = ShardingStrategy.HYBRID_SHARD
            return FullyShardedDataParallel(
                layers(), sharding_strategy=hybrid, use_orig_params=True, **options
            )

        mesh = features.cpu_mesh(2, 2, mesh_dim_names=("dp", "tp"))
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        train(
            features.fully_shard(
                parallel.parallelize_module(layers(), mesh["tp"], plan), mesh=mesh["dp"]
            )
        )
        train(features.fully_shard(layers(), mesh=mesh), 3)
        train(flat(), 3)
        for model, odd in ((features.fully_shard(layers(), mesh=mesh), 3), (flat(), 2)):
            train(model, 3, torch.optim.SGD(model.parameters(), lr=0.02 if rank == odd else 0.01))

    job.run(run, 4, preload=PRELOAD, timeout=170)
    assert sorted(each.partition("apart: ")[2] for each in job.complaints) == [
        "rank 2 differs from rank 0, first in 0.weight",
        "rank 3 differs from rank 1, first in 0.weight",
    ]


def test_comparisons_become_ever_rarer():
    steps = [0]
    while steps[-1] < 10**6:
        steps.append(next_due(steps[-1]))
    gaps = [later - earlier for earlier, later in itertools.pairwise(steps)]
    assert steps[:5] == [0, 1, 2, 4, 8] and gaps == sorted(gaps) and len(steps) < 80


def test_the_checksum_for_gpus_notices_any_flipped_bit():
    chance = random.Random(0)
    for _ in range(200):
        dtype = chance.choice([torch.float32, torch.bfloat16, torch.float64, torch.complex64])
        whole = torch.randn(chance.randint(1, 5), chance.randint(2, 6)).to(dtype)
        part = chance.choice([whole, whole.T, whole.flatten()[1:], whole[0, -1]])
        before = int(sum_of_words(part))
        whole[0, -1:].view(torch.uint8)[chance.randrange(min(4, whole.itemsize))] ^= (
            1 << chance.randrange(8)
        )
        assert int(sum_of_words(part)) != before
    assert int(sum_of_words(torch.empty(0, 3))) == 0
