"""Reads a rank's shard from a DataLoader, a sampler or indices. No sample is loaded."""

import itertools
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence, Set, Sized, ValuesView
from typing import Any

import numpy as np

from commcheck._buffers import host
from commcheck._ops.classes import is_a
from commcheck._ops.sampling import accelerate, samplers
from commcheck._ops.sampling.replay import batches_of, replay
from commcheck._ops.sampling.shard import Indices, Shard, UnknownOrderError

_INDICES = (Sequence, Iterator, KeysView, ValuesView)
_PLAIN_LOADERS = {"DataLoader", "DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"}
_SPARE = 1 << 20  # samples that a sampler may deal beyond all reason before it counts as endless


def shard_of(dealt_by: Any, results: int) -> Shard:
    if is_a(dealt_by, "lightning", "_FabricDataLoader"):
        dealt_by = dealt_by._dataloader
    if _is_loader(dealt_by):
        return _of_loader(dealt_by, results)
    if not _may_deal(dealt_by):
        raise TypeError(
            "dealt_by must be the DataLoader or sampler that dealt this rank's samples, or their "
            f"indices, not {type(dealt_by).__name__}"
        )
    if host.is_tensor(dealt_by) or isinstance(dealt_by, np.ndarray):
        dealt_by = dealt_by.tolist()
    if isinstance(dealt_by, _INDICES) and not samplers.is_one(dealt_by):
        return Shard(results, _flat(batches_of(dealt_by, results + _SPARE)))
    size = samplers.dataset_size(dealt_by)
    batches = replay(dealt_by, size, results + (size or 0) + _SPARE)
    return _of_batches(batches, dealt_by, size, results)


def _is_loader(value: object) -> bool:
    return is_a(value, "torch", "DataLoader") or is_a(value, "accelerate", "DataLoaderAdapter")


def _may_deal(value: Any) -> bool:
    """What yields samples must not be taken for indices, even if its samples are integers."""
    if isinstance(value, Set) and not isinstance(value, KeysView):
        return False
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Mapping)
        and not is_a(value, "torch", "Dataset", "_BaseDataLoaderIter")
        and not is_a(value, "lightning", "CombinedLoader")
        and not any(map(_is_loader, getattr(value, "__dict__", {}).values()))
    )


def _of_loader(loader: Any, results: int) -> Shard:
    dataset = loader.dataset
    if is_a(dataset, "torch", "IterableDataset"):
        raise UnknownOrderError("an iterable data set has no indices")
    if loader.num_workers and not getattr(loader, "in_order", True):
        raise UnknownOrderError("with in_order=False, batches come as the workers finish them")
    for kind in type(loader).__mro__:
        plain = kind.__name__ in _PLAIN_LOADERS and kind.__module__.startswith(("torch.", "accel"))
        if not plain and vars(kind).keys() & {"__iter__", "_get_iterator"}:
            raise UnknownOrderError(
                f"{kind.__name__} iterates in its own way. If it keeps the order of its sampler, "
                "pass that"
            )
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    size = len(dataset) if isinstance(dataset, Sized) else samplers.dataset_size(sampler)
    dispatches = is_a(loader, "accelerate", "DataLoaderDispatcher")
    if dispatches and loader.state.process_index != 0:
        return Shard(results, None, size, custom=False)
    batches = replay(sampler, size, results + (size or 0) + _SPARE, loader)
    skipped = loader.skip_batches if is_a(loader, "accelerate", "DataLoaderAdapter") else 0
    if not dispatches:
        return _of_batches(batches[skipped:], sampler, size, results)
    shares = [_flat(share[skipped:]) for share in accelerate.dispatch(loader, batches)]
    return Shard(
        results, None, size, padding=len(shares), custom=False, dispatched=dict(enumerate(shares))
    )


def _of_batches(batches: list[Any], sampler: Any, size: int | None, results: int) -> Shard:
    largest = max(map(len, batches), default=1) if batches and type(batches[0]) is list else 1
    padding = samplers.padding(sampler, largest)
    return Shard(results, _flat(batches), size, largest, padding, not samplers.is_known(sampler))


def _flat(batches: list[Any]) -> Indices:
    batched = batches and type(batches[0]) is list
    return np.fromiter(itertools.chain.from_iterable(batches) if batched else batches, np.int64)
