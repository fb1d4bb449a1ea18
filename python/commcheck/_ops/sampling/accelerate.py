"""What Accelerate's loaders do beyond their samplers: they seed shuffles, and dispatch batches."""

import copy
import itertools
import sys
from typing import Any

from commcheck._ops.classes import is_a
from commcheck._ops.sampling.shard import UnknownOrderError

_SPARE_SAMPLES = 1 << 14


def last_shuffle(sampler: Any, loader: Any) -> list[int] | None:
    """The last pass of a RandomSampler that Accelerate seeds. None for any other sampler."""
    if is_a(sampler, "accelerate", "SeedableRandomSampler"):
        return _last_seeded_pass(sampler)
    if (
        is_a(loader, "accelerate", "DataLoaderShard")
        and type(sampler) is sys.modules["torch.utils.data"].RandomSampler
        and sampler.generator is not None
    ):
        return _last_generated_pass(sampler, loader)
    return None


def dispatch(loader: Any, batches: list[Any]) -> list[list[list[int]]]:
    """The batches of each process, as DataLoaderDispatcher cuts them from the first one's."""
    if loader.batch_sampler is None or getattr(loader, "submesh_tp", None):
        raise UnknownOrderError("the loader dispatches without batches, or to copies of a shard")
    if loader.slice_fn is not sys.modules["accelerate.utils"].slice_tensors:
        raise UnknownOrderError("the loader cuts its batches with a slice_fn of its own")
    processes = loader.state.num_processes
    if not loader.split_batches:
        whole = len(batches) - (len(batches) % processes if loader._drop_last else 0)
        batches = [
            list(itertools.chain.from_iterable(batches[start : start + processes]))
            for start in range(0, whole, processes)
        ]
    shares: list[list[list[int]]] = [[] for _ in range(processes)]
    for number, batch in enumerate(batches, 1):
        each, left = divmod(len(batch), processes)
        if left and number == len(batches) and not loader._drop_last:
            batch, each = batch + batches[0][:processes], each + 1
        for process, share in enumerate(shares):
            share.append(batch[process * each : (process + 1) * each])
    return shares


def _last_seeded_pass(sampler: Any) -> list[int]:
    """A pass seeds the generator with its epoch, and counts the epoch up when it ends."""
    twin = _reseeded(sampler) if sampler.generator is not None else None
    if twin is None or twin.generator.initial_seed() != sampler.initial_seed + sampler.epoch - 1:
        raise UnknownOrderError("the sampler has finished no pass since its epoch was set")
    twin.epoch -= 1
    return list(twin)


def _last_generated_pass(sampler: Any, loader: Any) -> list[int]:
    """Repeats the passes from the seed. The last is the one that ends in the generator's state."""
    torch = sys.modules["torch"]
    twin, state = _reseeded(sampler), sampler.generator.get_state()
    # A rank that gets no batch of a small data set does not count its passes.
    for number in range(loader.iteration + 1 + _SPARE_SAMPLES // len(sampler)):
        if loader.generator is sampler.generator and not (number and loader.persistent_workers):
            # The loader draws its workers' seed first.
            torch.empty((), dtype=torch.int64).random_(generator=twin.generator)
        order = list(twin)
        if torch.equal(twin.generator.get_state(), state):
            return order
    raise UnknownOrderError(
        "the shuffle's generator has served more than whole passes of this loader. With "
        "Accelerate's use_seedable_sampler=True any pass can be repeated"
    )


def _reseeded(sampler: Any) -> Any:
    twin = copy.copy(sampler)
    twin.generator = sys.modules["torch"].Generator(sampler.generator.device)
    twin.generator.manual_seed(sampler.generator.initial_seed())
    return twin
