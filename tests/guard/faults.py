"""Plain programs for three ranks with one fault each. Rank 1 is at fault.

The tests and bench/guard_faults.py run them. Each returns whether this rank's result is right.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

SIZE = 3


class Fault(NamedTuple):
    program: Callable[[int], bool]
    error: str
    cause: str  # a pattern for the message
    needs: str  # "" or "warning"
    lasting: bool  # whether even strict mode leaves the group unusable


FAULTS = {}


def fault(cause, error="MismatchError", needs="", lasting=False):
    def register(program):
        FAULTS[program.__name__] = Fault(program, error, cause, needs, lasting)
        return program

    return register


def summed(tensor, **options):
    want = tensor.clone() * SIZE
    dist.all_reduce(tensor, **options)
    return torch.equal(tensor, want)


def grid():
    return torch.arange(12.0).reshape(3, 4)


@fault("rank 1 disagrees on the operation")
def other_operation(rank):
    values = torch.ones(6)
    dist.reduce(values, 0) if rank == 1 else dist.all_reduce(values)
    return bool((values == SIZE).all())


@fault("rank 1 disagrees on the root")
def other_root(rank):
    values = torch.full((6,), rank)
    dist.broadcast(values, 2 if rank == 1 else 0)
    return not values.any()


@fault("rank 1 disagrees on the reduction")
def other_reduction(rank):
    return summed(torch.ones(30), op=dist.ReduceOp.MIN if rank == 1 else dist.ReduceOp.SUM)


@fault("rank 1 disagrees on the dtype")
def other_dtype(rank):
    return summed(torch.ones(6, dtype=torch.float16 if rank == 1 else torch.bfloat16))


@fault("rank 1 disagrees on the shape")
def other_shape(rank):
    return summed(grid().T.contiguous() if rank == 1 else grid())


@fault("rank 1 disagrees on the shape")
def short_buffer(rank):
    values = torch.ones(3 if rank == 1 else 9)
    dist.broadcast(values, 0)
    return len(values) == 9


@fault("rank 1 disagrees on the layout")
def transposed_memory(rank):
    return summed(grid().T.contiguous().T if rank == 1 else grid())


@fault("would misread the layout on rank 1")
def column_view(rank):
    values = torch.zeros(3, 4)[:, 0] if rank == 1 else torch.arange(3.0)
    dist.broadcast(values, 0)
    return values.tolist() == [0, 1, 2]


@fault("rank 1 sends 1 x float32 to rank 0, which expects 2 x float32")
def split_sizes(rank):
    sent, got = [1 if rank == 1 else 2, 2, 2], torch.zeros(6)
    dist.all_to_all_single(got, torch.ones(sum(sent)), [2, 2, 2], sent)
    return bool(got.all())


@fault("rank 1 does not match the recv of rank 0 in the shape")
def short_message(rank):
    if rank == 1:
        dist.send(torch.ones(3), 0, tag=7)
    elif rank == 0:
        dist.recv(values := torch.zeros(5), 1, tag=7)
        return bool(values.all())
    return True


@fault("rank 1 does not match the send of rank 0 in the dtype")
def message_dtype(rank):
    if rank == 0:
        dist.send(torch.ones(4), 1)
    elif rank == 1:
        dist.recv(values := torch.zeros(4, dtype=torch.int32), 0)
        return bool((values == 1).all())
    return True


@fault("rank 1 does not match the recv of rank 0 in the shape")
def short_message_from_any_source(rank):
    if rank == 1:
        dist.send(torch.ones(3), 0, tag=8)
    elif rank == 0:
        dist.irecv(values := torch.zeros(5), tag=8).wait()
        return bool(values.all())
    return True


@fault(r"(?s)deadlock: ranks 0-1 .*tag 1\).*tag 2\)", "MissingRankError", lasting=True)
def other_tag(rank):
    if rank < 2:
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank, tag=1 + rank)
    return True


@fault("deadlock: ranks 0-1 wait for each other", "MissingRankError", lasting=True)
def both_send_first(rank):
    if rank < 2:
        dist.send(torch.ones(1), 1 - rank)
        dist.recv(torch.ones(1), 1 - rank)
    return True


@fault("deadlock: rank 1 and ranks 0, 2 wait for each other", "MissingRankError", lasting=True)
def other_group(rank):
    group = dist.new_group(timeout=timedelta(seconds=10))
    return summed(torch.ones(1), group=group if rank == 1 else None)


@fault("rank 1 creates other groups, or groups in a different order", lasting=True)
def group_order(rank):
    for ranks in ([0, 1], [0, 1, 2])[:: -1 if rank == 1 else 1]:
        dist.new_group(ranks, timeout=timedelta(seconds=10))
    return summed(torch.ones(1))


@fault("rank 1 disagrees on the operation", lasting=True)
def extra_training_step(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    for _ in range(4 if rank == 1 else 3):
        model(torch.ones(1, 2)).sum().backward()
    dist.barrier()
    return rank != 1


@fault("rank 1 may have swapped it", needs="warning")
def crossed_calls(rank):
    hits, total = torch.tensor(1), torch.tensor(10)
    if rank == 1:
        dist.all_reduce(total)
        dist.all_reduce(hits)
    else:
        dist.all_reduce(hits)
        dist.all_reduce(total)
    return bool(hits == SIZE)


def replicas_agree(model):
    dist.all_gather_object(weights := [None] * SIZE, [p.tolist() for p in model.parameters()])
    return all(each == weights[0] for each in weights)


def train_replica(rank, steps=6, rate=0.1, before_step=None, bypass=False, **options):
    torch.manual_seed(0 if options.get("init_sync", True) else rank == 1)
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    model = nn.parallel.DistributedDataParallel(layers, **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for step in range(steps):
        optimizer.zero_grad()
        (layers if bypass else model)(torch.ones(4) * (rank == 1)).square().sum().backward()
        if before_step:
            before_step(step, layers)
        optimizer.step()
    return replicas_agree(layers)


DRIFT = r"(?s)drifted apart: rank 1 differs from ranks 0, 2, first in "


@fault(DRIFT + r"0.weight\n.*steps 0 and 1.*no forward pass through DDP", needs="warning")
def bypassed_ddp(rank):
    return train_replica(rank, bypass=True)


@fault(DRIFT + r"0.weight\n.*before the first optimizer step", needs="warning")
def unequal_initial_weights(rank):
    return train_replica(rank, init_sync=False)


@fault(DRIFT + r"0.weight\n.*between optimizer steps 0 and 1", needs="warning")
def other_learning_rate(rank):
    return train_replica(rank, rate=0.2 if rank == 1 else 0.1)


@fault(DRIFT + r"1.bias\n.*between optimizer steps 3 and 6", needs="warning")
def miscalculated_step(rank):
    def miscalculate(step, layers):
        if (step, rank) == (5, 1):
            layers[1].bias.grad += 1e-3

    return train_replica(rank, before_step=miscalculate)


@fault(r"(?s)rank 1 has parameters or buffers in another order.*rank 1 +has far", lasting=True)
def buffer_order(rank):
    layer = nn.Linear(2, 2)
    for name, value in [("near", 1.0), ("far", 1000.0)][:: -1 if rank == 1 else 1]:
        layer.register_buffer(name, torch.full((2,), value))
    nn.parallel.DistributedDataParallel(layer)
    dist.barrier()
    return bool(layer.near[0] == 1)


@fault(r"'\w+' on rank 0 met '\w+' on rank 1", needs="warning")
def metric_order(rank):
    metrics = {"loss": torch.tensor(100.0), "accuracy": torch.tensor(1.0), "f1": torch.tensor(0.0)}
    for name in ["accuracy", "f1", "loss"] if rank == 1 else metrics:
        dist.all_reduce(metrics[name])
    return bool(metrics["accuracy"] == SIZE)


@fault(r"all_gather on rank 1 at faults.py:\d+: outputs 0 and 1 share memory", needs="warning")
def outputs_that_share_memory(rank):
    slots = [torch.zeros(1)] * SIZE if rank == 1 else list(torch.zeros(SIZE, 1))
    dist.all_gather(slots, torch.tensor([float(rank)]))
    return torch.cat(slots).tolist() == [0, 1, 2]


@fault(r"all_reduce on rank 1 at faults.py:\d+: its tensor was changed", needs="warning")
def tensor_changed_in_flight(rank):
    values, token = torch.ones(4), torch.zeros(1)
    if rank == 0:
        dist.recv(token, 1)  # so that the call cannot end first
    work = dist.all_reduce(values, async_op=True)
    if rank == 1:
        values /= SIZE
        dist.send(token, 0)
    work.wait()
    if rank != 1:
        values /= SIZE
    return bool((values == 1).all())


@fault(r"isend on rank 1 at faults.py:\d+: its handle was dropped", needs="warning")
def dropped_send(rank):
    values = torch.ones(1)
    if rank == 1:
        dist.isend(values, 0, tag=9)
    dist.barrier()
    dist.barrier()  # So rank 1 has waited once before the receive is posted.
    if rank == 0:
        dist.recv(values, 1, tag=9)
    dist.barrier()
    return True


@fault(r"all_reduce at faults.py:\d+ is made by process \d+, a fork of rank 1", needs="warning")
def call_in_forked_worker(rank):
    if rank != 1:
        return True
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(3)
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(1))
        os._exit(0)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError("the worker has timed out")
    return True


@fault("rank 1 feeds NaN", needs="warning")
def nan_input(rank):
    values = torch.tensor([1.0, torch.nan if rank == 1 else 1.0])
    dist.all_reduce(values)
    return not values.isnan().any()


@fault(r"(?s)for rank 1\n.*alive.*faults.py:\d+ stuck_rank", "MissingRankError", lasting=True)
def stuck_rank(rank):
    if rank == 1:
        time.sleep(60)
    return summed(torch.ones(1))


@fault(r"(?s)for rank 1\n.*killed", "MissingRankError", lasting=True)
def killed_rank(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return summed(torch.ones(1))


@fault(r"(?s)for rank 1\n.*(exited|destroyed its process group)", "MissingRankError", lasting=True)
def early_exit(rank):
    if rank == 1:
        sys.exit(0)
    return summed(torch.ones(1))
