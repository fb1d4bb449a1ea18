import itertools
import random
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

import commcheck as cc
import features
from commcheck._base import hooks
from commcheck._ops.sampling import ShardingError, order_of, shard_of


def read(loader):
    """For a data set whose samples are their own indices."""
    return [index for batch in loader for index in np.atleast_1d(batch).tolist()]


def generators():
    return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()


class Custom(Sampler):
    def __init__(self, deal, **state):
        self.deal, self.lock = deal, threading.Lock()
        vars(self).update(state)

    def __iter__(self):
        return iter(self.deal(self))


@pytest.mark.ranks(3, hosts=2)
def test_it_undoes_samplers(rank):
    for size, shuffle in itertools.product([0, 1, 2, 4, 11], [False, True]):
        data = [None if index % 3 == 1 else {"index": index} for index in range(size)]
        sampler = DistributedSampler(data, shuffle=shuffle, seed=5)
        sampler.set_epoch(size)
        batches = BatchSampler(sampler, 2, False)
        indices = list(sampler)
        part = [data[index] for index in indices]
        for dealt_by in [
            *(sampler, batches, indices, np.array(indices), torch.tensor(indices), iter(indices)),
            DataLoader(data, 3, sampler=sampler),
            DataLoader(data, None, sampler=batches),
            DataLoader(data, batch_sampler=batches),
            DataLoader(data, batch_sampler=list(batches)),
        ]:
            assert cc.collect_results(part, dealt_by) == (None if rank else data)
        assert len(part) == len(indices)
    block = range(5)[2 * rank : 2 * rank + 2]
    assert cc.collect_results(iter(block), block) == (None if rank else [0, 1, 2, 3, 4])

    group = dist.new_group([1, 2])
    if rank:
        got = cc.collect_results([rank], [2 - rank], group=group)
        assert got == ([2, 1] if rank == 1 else None)


@pytest.mark.ranks(3)
def test_faults_reach_all_ranks(rank):
    def fails(part, dealt_by, text, ranks=(0, 1, 2), kind=cc.MismatchError, **options):
        with pytest.raises(kind, match=text) as caught:
            cc.collect_results(read(dealt_by) if part is None else part, dealt_by, **options)
        assert caught.value.ranks == ranks

    data = range(11)
    sampler = DistributedSampler(data, shuffle=False)
    own = list(sampler)
    fails(own[: 2 if rank == 1 else 4], sampler, r"missing on rank 1(?s:.*)samples 7, 10", (1,))
    fails(own * 2, sampler, "8 results for 4 samples")
    fails(None, DistributedSampler(data, shuffle=False, drop_last=True), "samples 9-10 of 11")
    fails(None, DataLoader(data, 3, sampler=sampler, drop_last=True), "samples 9-10 of 11")
    fails(None, DistributedSampler(data, seed=rank), "no rank was dealt")
    fails(None, DataLoader(data, 4), "not sharded: samples 0-10")
    fails(None, DataLoader([0]), "not sharded")
    fails(None, DataLoader(data, 4, drop_last=True), "samples 8-10 of 11; ranks were not sharded")
    fails(None, DistributedSampler(data, 2, rank % 2), "not sharded")
    fails(None, DistributedSampler(range(11 + (rank == 2))), "differs on rank 2", (2,))
    for indices in [data, [*data, 0], own * 2, sorted(own * 2), np.roll(data, rank)]:
        fails(None, indices, "not sharded")
    fails(None, [10**15 * rank], "samples 1-999999999999999, ")
    fails(None, [rank - 1], "outside", (0,))

    upgrade = r"Replace collect_results\(part, len\(dataset\)\) with collect_results\(part, loader"
    for size in (11, np.int64(11), torch.tensor(11)):
        fails(own, size, upgrade, kind=cc.RankError)
    fails(own, None, upgrade, kind=cc.RankError, size=11)
    for part, dealt_by in [
        *((bad, [1]) for bad in (7, {"a": 1}, {1}, [lambda: 0], (1 / 0 for _ in "a"))),
        *(([1], bad) for bad in (None, "1", {1}, [1.0], [True], [DataLoader([1])])),
        ([1], iter(DataLoader([1]))),
        ([1], RandomSampler(data)),
    ]:
        arguments = (part, dealt_by) if rank == 1 else ([rank], [rank])
        fails(*arguments, "rank 1", (1,), cc.RankError)


def test_an_order_that_cannot_be_known_is_refused_and_nothing_is_disturbed():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(4))

    class Backwards(DataLoader):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    def counting(sampler):
        sampler.passes[0] += 1
        return range(4) if sampler.passes[0] > 1 else range(3, -1, -1)

    data, generator = range(4), torch.Generator()
    stateful = Custom(counting, passes=[0])
    for dealt_by in [
        DataLoader(data, shuffle=True),
        DataLoader(data, shuffle=True, generator=generator),
        SubsetRandomSampler([0, 1]),
        WeightedRandomSampler([1, 1], 2, replacement=False),
        Custom(lambda _: random.sample(data, 4)),
        Custom(lambda _: np.random.permutation(4)),
        Custom(lambda _: random.SystemRandom().sample(data, 4)),
        Custom(lambda self: self.rng.permutation(4), rng=np.random.default_rng(0)),
        Custom(lambda self: itertools.islice(self.rest, 4), rest=itertools.cycle(data)),
        BatchSampler(stateful, 2, False),
        DataLoader(Stream()),
        Backwards(data),
    ]:
        part = read(dealt_by)
        before = generators(), generator.get_state().tolist(), list(stateful.passes)
        with pytest.raises(cc.RankError, match="cannot know the order"):
            cc.collect_results(part, dealt_by)
        assert before == (generators(), generator.get_state().tolist(), stateful.passes)
    unknown = [Custom(lambda _: itertools.repeat([0] * 1000))]
    if hasattr(DataLoader(data), "in_order"):
        unknown.append(DataLoader(data, num_workers=1, in_order=False))
    for dealt_by in unknown:
        with pytest.raises(cc.RankError, match="cannot know the order"):
            cc.collect_results(data, dealt_by)


def test_a_sampler_that_seeds_itself_is_followed():
    def globally(_):
        torch.manual_seed(3)
        return torch.randperm(9)

    def privately(sampler):
        sampler.order = torch.randperm(9, generator=sampler.generator.manual_seed(3)).tolist()
        return sampler.order

    for sampler in [Custom(globally), Custom(privately, generator=torch.Generator())]:
        part = read(sampler)
        torch.rand(1)
        before = generators()
        assert cc.collect_results(part, sampler) == list(range(9))
        assert generators() == before


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=3))
def test_any_indices_give_the_right_order_or_an_error(dealt):
    joined = list(itertools.chain(*dealt))
    whole = list(range(max(joined, default=-1) + 1))
    try:
        order = order_of({rank: shard_of(own, len(own)) for rank, own in enumerate(dealt)})
    except ShardingError:
        assert sorted(joined) != whole
    else:
        assert [joined[position] for position in order] == whole


@pytest.mark.ranks(2)
def test_a_generator_runs_before_the_call_and_may_make_checked_calls(rank):
    def evaluate():
        yield cc.safe_broadcast_object(7) + rank
        begun.append("the generator's end")

    begun = []
    hooks.before_call.append(lambda name, _: begun.append(name))  # as a call's time-out starts
    assert cc.collect_results(evaluate(), [rank]) == (None if rank else [7, 8])
    assert begun == ["safe_broadcast_object", "the generator's end", "collect_results"]


def whole_or_missing(loader, size, rank):
    """What is right follows from the samples that the ranks really got."""
    part = read(loader)
    missing = set(range(size)).difference(*cc.safe_all_gather_object(part))
    before = generators()
    if missing:
        with pytest.raises(cc.MismatchError, match=rf"no rank was dealt samples? {min(missing)}\b"):
            cc.collect_results(part, loader)
    else:
        assert cc.collect_results(part, loader) == (None if rank else list(range(size)))
    assert generators() == before


@pytest.mark.ranks(2, init=False, timeout=150, preload=["torch._dynamo"])
def test_the_loaders_of_accelerate(rank):
    from accelerate import Accelerator, skip_first_batches
    from accelerate.data_loader import prepare_data_loader

    features.require_accelerate()
    accelerator = Accelerator(cpu=True)
    flags = [False, True]
    for size, split, even, drop_last, shuffle, dispatch in itertools.product(
        [3, 10, 17], flags, flags, flags, [None, "seedable", "default", "generator"], flags
    ):
        if dispatch and (not even or size == 3 or shuffle in ("default", "generator")):
            continue
        if size == 3 and drop_last:  # no batch at all
            continue
        torch.manual_seed(rank if dispatch else 0)
        generator = torch.Generator().manual_seed(1) if shuffle == "generator" else None
        loader = prepare_data_loader(
            DataLoader(range(size), 4, bool(shuffle), drop_last=drop_last, generator=generator),
            accelerator.device,
            put_on_device=True,
            split_batches=split,
            even_batches=even,
            dispatch_batches=dispatch,
            use_seedable_sampler=shuffle == "seedable",
            rng_types=["generator"],
        )
        for _ in range(1 + bool(shuffle)):
            whole_or_missing(loader, size, rank)
        if size == 17 and not shuffle:
            whole_or_missing(skip_first_batches(loader, 1), size, rank)

    uneven = [[4], [0, 2, 1], [3, 5]]
    loader = prepare_data_loader(DataLoader(range(6), batch_sampler=uneven), even_batches=False)
    whole_or_missing(loader, 6, rank)
    loader = accelerator.prepare(DataLoader(range(10), 4))
    part = read(loader)
    assert cc.collect_results(part, part) == (None if rank else list(range(10)))
    loader = prepare_data_loader(
        DataLoader(range(10), 4, True),
        accelerator.device,
        put_on_device=True,
        dispatch_batches=True,
    )
    with pytest.raises(cc.RankError, match="cannot know the order"):
        cc.collect_results(read(loader), loader)


@pytest.mark.ranks(2, init=False, timeout=150, preload=["torch._dynamo"])
def test_the_loaders_of_lightning(rank, monkeypatch, tmp_path):
    import lightning

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")  # Lightning then starts no ranks itself
    collected = []

    class Echo(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.part = torch.nn.Parameter(torch.ones(1)), []

        def validation_step(self, batch):
            self.part += batch.tolist()

        predict_step = validation_step

        def on_validation_epoch_end(self):
            collected.append(cc.collect_results(self.part, self.trainer.val_dataloaders))

        def on_predict_epoch_end(self):
            collected.append(cc.collect_results(self.part, self.trainer.predict_dataloaders))

    def loaders():
        yield DataLoader(range(11), 4)
        yield DataLoader(range(11), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
        shuffled = SubsetRandomSampler(range(11), torch.Generator().manual_seed(1))
        yield DataLoader(range(11), 4, sampler=shuffled)

    options = {"accelerator": "cpu", "strategy": "ddp", "devices": 2}
    trainer = lightning.Trainer(**options, barebones=True)
    for loader in loaders():
        trainer.validate(Echo(), loader, verbose=False)
        trainer.predict(Echo(), loader)
    assert collected == [None if rank else list(range(11))] * 6

    fabric = lightning.Fabric(**options)
    fabric.launch()
    for loader in fabric.setup_dataloaders(*loaders()):
        for _ in range(2):
            whole_or_missing(loader, 11, rank)
