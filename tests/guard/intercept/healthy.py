"""Correct programs that a careless guard would fail or hang. Each returns values to compare."""

import contextlib
import copy
import inspect
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import features

PLAIN, TRAINING = [], []


def plain(program):
    PLAIN.append(program)
    return program


def training(program):
    TRAINING.append(program)
    return program


@plain
def every_collective(rank, size):
    results = []

    def run(collective, result, *args):
        if work := collective(*args, async_op=async_op):
            work.wait()
        results.append(copy.deepcopy(result))

    def parts():
        return [torch.randn(2, 3) for _ in range(size)]

    for async_op in (False, True, rank == 0):
        one, whole = torch.randn(2, 3), torch.randn(2 * size, 3)
        run(dist.all_reduce, one, one, dist.ReduceOp.MAX)
        run(dist.broadcast, one, one, size - 1)
        run(dist.reduce, one if rank == 1 else None, one, 1)
        one = torch.randn(2, 3)
        run(dist.all_gather, out := parts(), out, one)
        run(dist.all_gather_into_tensor, whole, whole, one)
        run(dist.gather, out := parts() if rank == 1 else None, one, out, 1)
        run(dist.scatter, one, one, parts() if rank == 1 else None, 1)
        if features.gloo_has("reduce_scatter"):
            run(dist.reduce_scatter, one, one, parts())
        run(dist.reduce_scatter_tensor, one, one, whole)
        run(dist.all_to_all_single, out := whole.clone(), out, whole)
        run(dist.all_reduce_coalesced, out := parts(), out)
        run(dist.all_reduce, z := torch.randn(2, dtype=torch.complex64), z)
        run(dist.all_reduce, None, torch.empty(0))
        run(dist.barrier, async_op)
    dist.monitored_barrier()
    return results


@plain
def objects(rank, size):
    gathered, sent = [None] * size, ["x" * 10 * rank]
    dist.all_gather_object(gathered, "x" * rank)
    dist.broadcast_object_list(sent, 1)
    dist.scatter_object_list(mine := [None], gathered if rank == 0 else None)
    if rank < 2 and hasattr(dist, "send_object_list"):
        (dist.recv_object_list if rank else dist.send_object_list)(sent, 1 - rank)
    return [gathered, sent, mine]


@plain
def uneven_splits(rank, size):
    got = torch.empty(sum(range(size)), 2)
    dist.all_to_all_single(got, torch.randn(size * rank, 2), list(range(size)), [rank] * size)
    return got


@plain
def layouts_that_work(rank, size):
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    dist.all_reduce(image)
    columns = torch.zeros(4, size)
    dist.all_gather(list(columns.T), torch.randn(4, 2)[:, 0])
    scalar = torch.tensor(5.0) if rank == 0 else torch.zeros(1)
    dist.broadcast(scalar, 0)
    dist.all_reduce(row := torch.randn(3, 4)[1:2])
    dist.all_reduce(sparse := torch.eye(size)[: rank + 1].sum(0).to_sparse())
    return [image, columns, scalar, row, sparse.to_dense()]


@plain
def asynchronous_calls_do_not_block(rank, size):
    values, token = torch.randn(4), torch.zeros(1)
    if rank == 1:
        dist.recv(token, 0)
    work = dist.all_reduce(values, async_op=True)
    if rank == 0:
        dist.send(token, 1)
    work.wait()
    return values


@plain
def results_changed_at_once(rank, size):
    tensors = [torch.randn(5000) for _ in range(20)]
    works = [dist.all_reduce(each, async_op=True) for each in tensors]
    for work in works[rank:] + works[:rank]:
        work.get_future().then(lambda done: done.value()[0].mul_(rank)).wait()
    return tensors


@plain
def messages(rank, size):
    after, before = (rank + 1) % size, (rank - 1) % size
    flat, late = torch.zeros(6), torch.zeros(2)
    works = [dist.irecv(late, before, tag=12), dist.isend(torch.randn(2, 3), after, tag=11)]
    works += [dist.irecv(flat, before, tag=11), dist.isend(torch.randn(2), after, tag=12)]
    for work in works:
        work.wait()
    ring = [dist.P2POp(dist.isend, flat, after), dist.P2POp(dist.irecv, flat.clone(), before)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    return [flat, late]


@plain
def any_source(rank, size):
    got = torch.zeros(3)
    if rank == 1:
        for length in (3, 3, 2):
            dist.send(torch.randn(length), 0, tag=1)
    elif rank == 0:
        dist.recv(got, tag=1)
        dist.irecv(got, tag=1).wait()
        dist.recv(got[:2], 1, tag=1)
    return got


@plain
def threads_that_share_a_tag(rank, size):
    got = []

    def exchange(source, tag, thread):
        for step in range(20):
            if rank == 1:
                dist.send(torch.tensor([100.0 * thread + step]), 0, tag=tag)
            elif rank == 0:
                dist.recv(value := torch.zeros(1), source, tag=tag)
                got.append(value.item())

    with ThreadPoolExecutor(2) as pool:
        for source, tag in [(1, 11), (None, 12)]:
            list(pool.map(exchange, [source] * 2, [tag] * 2, range(2)))
    return sorted(got)


@plain
def threads_that_mix_send_and_isend(rank, size):
    def send(thread):
        for step in range(20):
            value = torch.tensor([100.0 * thread + step])
            dist.isend(value, 0, tag=13).wait() if thread else dist.send(value, 0, tag=13)

    got = torch.zeros(40)
    if rank == 1:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(send, range(2)))
    elif rank == 0:
        time.sleep(0.1)  # so that strict mode is holding a `send` when an `isend` comes
        for value in got.split(1):
            dist.recv(value, 1, tag=13)
    return got.sort().values


@plain
def overlapping_receives_from_any_source(rank, size):
    got = torch.zeros(size - 1, 2)
    if rank == 0:
        for work in reversed([dist.irecv(row, tag=14) for row in got]):
            work.wait()
    else:
        dist.send(torch.full((2,), float(rank)), 0, tag=14)
    return got.sum()


@plain
def refused_calls(rank, size):
    with contextlib.suppress(RuntimeError):
        dist.all_reduce(torch.ones(2, dtype=features.REFUSED_DTYPE))
    values = torch.randn(2, 2)
    if rank == 0:
        try:
            dist.send(values[:, 0], 1)
        except RuntimeError:
            dist.send(values[:, 0].contiguous(), 1)
        dist.send(values, 1)
    elif rank == 1:
        dist.recv(values[0], 0)
        dist.recv(values, 0)
    return values


@plain
def subgroups(rank, size):
    results = []
    dist.new_group([rank])
    for repeat in range(2):
        pair = dist.new_group([0, size - 1])
        if rank in (0, size - 1):
            dist.broadcast(values := torch.randn(2 + repeat), size - 1, pair)
            results.append(values)
        dist.barrier()
        dist.destroy_process_group(pair)
    return results


@plain
def a_thread_for_each_group(rank, size):
    jobs = [(dist.new_group(), torch.randn(length)) for length in (2, 3)]

    def repeat(group, values):
        for _ in range(10):
            dist.all_reduce(values, group=group)

    threads = [threading.Thread(target=repeat, args=job) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [values for _, values in jobs]


@plain
def modes_of_torch(rank, size):
    with torch.inference_mode():
        dist.all_reduce(values := torch.randn(3))
    if rank == 0:
        with contextlib.suppress(NotImplementedError):  # up to torch 2.8 there is no kernel
            dist.all_reduce(torch.ones(3, device="meta"))
    return values


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    torch.manual_seed(dist.get_rank())
    return model


def weights(model):
    return [each.detach() for each in model.parameters()]


def train(model, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
    return weights(model)


@training
def ddp_with_uneven_inputs(rank, size):
    model = DistributedDataParallel(network(), bucket_cap_mb=0.0001, gradient_as_bucket_view=True)
    with model.join():
        return train(model, 2 + rank)


@training
def ddp_without_sync(rank, size):
    model = DistributedDataParallel(network())
    with model.no_sync():
        model(torch.randn(8, 4)).sum().backward()
    return train(model) + train(DistributedDataParallel(network(), static_graph=True))


@training
def ddp_with_unused_parameters(rank, size):
    class Branches(nn.ModuleList):
        def forward(self, batch):
            return self[rank % 2](batch)

    branches = Branches([nn.Linear(4, 4) for _ in range(3)])
    return train(DistributedDataParallel(branches, find_unused_parameters=True))


@training
def ddp_with_hooks(rank, size):
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    results = []
    for hook in [(None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook)]:
        model = DistributedDataParallel(network())
        model.register_comm_hook(*hook)
        results += train(model, 4)
    return results


@training
def ddp_with_overflowing_loss_scale(rank, size):
    model, scaler = DistributedDataParallel(network()), torch.amp.GradScaler("cpu", 2.0**24)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(12):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.randn(8, 4)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**24
    return weights(model)


@training
def fsdp2_and_checkpoint(rank, size, directory):
    import torch.distributed.checkpoint as checkpoint

    if not (fully_shard := features.find_fully_shard()):
        return None
    model, mesh = network(), features.cpu_mesh(size)
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    train(model)
    checkpoint.save(model.state_dict(), checkpoint_id=directory)
    checkpoint.async_save(model.state_dict(), checkpoint_id=directory / "async").result()
    checkpoint.load(model.state_dict(), checkpoint_id=directory)
    return [each.full_tensor().detach() for each in model.parameters()]


@training
def dtensor(rank, size):
    names = "Replicate", "Shard", "distribute_tensor"
    Replicate, Shard, distribute_tensor = map(features.of_dtensor, names)
    mesh = features.cpu_mesh(size)
    left = distribute_tensor(torch.randn(5, 7), mesh, [Shard(1)]).requires_grad_()
    right = distribute_tensor(torch.randn(7, 4), mesh, [Shard(0)])
    product = (left @ right).redistribute(mesh, [Shard(0)]).redistribute(mesh, [Shard(1)])
    product.redistribute(mesh, [Replicate()]).T.sum().backward()
    return [product.full_tensor().detach(), left.grad.full_tensor()]


@training
def pipeline(rank, size):
    if not features.find("Schedule1F1B", "pipelining"):
        return None
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

    layer = nn.Linear(4, 4)
    example = inspect.signature(PipelineStage).parameters["input_args"]
    shapes = [torch.ones(2, 4)] if example.default is example.empty else []
    stage = PipelineStage(layer, rank, size, torch.device("cpu"), *shapes)
    # Older releases wait for only the last message of a batch, so 1F1B hangs on plain Gloo.
    waits_for_all = features.find("_wait_batch_p2p", "pipelining.schedules")
    kind = Schedule1F1B if waits_for_all else ScheduleGPipe
    schedule = kind(stage, 4, loss_fn=nn.functional.mse_loss)
    for _ in range(2):
        batch = torch.randn(8, 4)
        schedule.step(*[batch][: rank == 0], target=batch if rank == size - 1 else None)
    return layer.weight.grad


@training
def compiled(rank, size):
    @torch.compile(backend="aot_eager")
    def step(values):
        values = values.sin()
        dist.all_reduce(values)
        dist.broadcast(values, 0, async_op=True).wait()
        return values.cos()

    torch.compiler.reset()
    model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
    return [step(torch.randn(3)), train(model)]
