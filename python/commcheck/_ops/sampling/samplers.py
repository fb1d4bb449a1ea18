"""What is known about the samplers of torch, Lightning and Accelerate."""

from collections.abc import Iterator, Sized
from typing import Any

from commcheck._ops.classes import is_a, package_of

# These keep no state between passes, and draw from no generator but one that they seed.
_KNOWN = {
    ("torch", "BatchSampler"),
    ("torch", "DistributedSampler"),
    ("torch", "SequentialSampler"),
    ("accelerate", "BatchSamplerShard"),
    ("accelerate", "SkipBatchSampler"),
    ("lightning", "UnrepeatedDistributedSampler"),
}

INNER_NAMES = ("_batch_sampler", "batch_sampler", "sampler", "_sampler")
DATASET_NAMES = ("dataset", "data_source")


def is_one(value: object) -> bool:
    return is_a(value, "torch", "Sampler") or is_a(value, "lightning", "_IndexBatchSamplerWrapper")


def is_known(sampler: Any) -> bool:
    return all((package_of(type(each)), type(each).__name__) in _KNOWN for each in chain(sampler))


def chain(sampler: Any) -> Iterator[Any]:
    """`sampler`, the one that it wraps, and so on."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        holder = sampler.dataset if wraps_as_dataset(sampler) else sampler
        inner = (getattr(holder, name, None) for name in INNER_NAMES)
        sampler = next((each for each in inner if each is not None), None)


def wraps_as_dataset(sampler: Any) -> bool:
    """Lightning shards a sampler by making a data set of the indices that it deals."""
    return is_a(getattr(sampler, "dataset", None), "lightning", "_DatasetSamplerWrapper")


def dataset_size(sampler: Any) -> int | None:
    """The innermost sampler is the one that indexes the data set."""
    *outer, innermost = chain(sampler)
    for each in (innermost, *reversed(outer)):
        for name in DATASET_NAMES:
            if isinstance(dataset := getattr(each, name, None), Sized):
                return len(dataset)
    return None


def padding(sampler: Any, batch_size: int) -> int:
    """The most samples that the chain repeats to give all ranks equally many."""
    most = 0
    for each in chain(sampler):
        if is_a(each, "torch", "DistributedSampler"):
            most += getattr(each, "num_replicas", 1) - 1
        elif is_a(each, "accelerate", "BatchSamplerShard"):
            most += each.num_processes * batch_size - 1
    return most
