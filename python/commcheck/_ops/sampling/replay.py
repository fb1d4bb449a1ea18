"""Repeats a sampler's last pass, and leaves the sampler and the job's generators as they are."""

import contextlib
import copy
import operator
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from commcheck._buffers import host
from commcheck._ops.classes import attributes_of, is_a
from commcheck._ops.sampling import accelerate, samplers
from commcheck._ops.sampling.shard import UnknownOrderError
from commcheck._torch import objects

# A shuffle of a few samples often comes out the same twice.
_FEW_SAMPLES, _PASSES_OVER_FEW = 256, 32
_DEEPEST = 2
_SCALARS = {int, float, bool, str, type(None)}


def replay(sampler: Any, size: int | None, most: int, loader: Any = None) -> list[Any]:
    """The indices, or batches of them, that `sampler` last dealt."""
    if samplers.is_known(sampler):
        return batches_of(sampler, most)
    name = type(list(samplers.chain(sampler))[-1]).__name__
    with _generators_kept():
        before = _Copier(most, loader).copy(sampler)
        after = _Copier(most, None).copy(before)
        first = batches_of(after, most)
        few = (len(first) if size is None else size) <= _FEW_SAMPLES
        # No early exit: a sampler may make collectives, which all ranks must make equally often.
        same = [batches_of(after, most) == first for _ in range(_PASSES_OVER_FEW if few else 1)]
    if not all(same):
        raise UnknownOrderError(f"{name} deals in another order on each pass")
    if not _unchanged(before, after, set()):
        raise UnknownOrderError(f"each pass changes the state of {name}")
    return first


def batches_of(dealt: Iterable[Any], most: int) -> list[Any]:
    """A list of indices, or of lists of them."""
    found: list[Any] = []
    count = 0
    for item in dealt:
        if type(item) is not int:
            item = item.tolist() if hasattr(item, "tolist") else item
            if isinstance(item, list | tuple | range):
                item = [index if type(index) is int else _index(index) for index in item]
                count += max(len(item) - 1, 0)
            else:
                item = _index(item)
        found.append(item)
        if (count := count + 1) > most:
            raise UnknownOrderError(f"{type(dealt).__name__} does not end after {most} samples")
    if len(set(map(type, found))) > 1:
        return [item if type(item) is list else [item] for item in found]
    return found


def _index(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"a sample's index must be an integer, not {type(value).__name__}")
    return operator.index(value)


@contextlib.contextmanager
def _generators_kept() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield


class _Recorded(list[Any]):
    """Stands in for Lightning's data set of indices, which `reset` would draw anew."""

    def reset(self) -> None:
        pass


class _Copier:
    """Copies what a pass may change. A deep copy would include data sets, models and trainers."""

    def __init__(self, most: int, loader: Any) -> None:
        self._most = most
        self._loader = loader
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = 0) -> Any:
        """`depth` counts the objects other than samplers that lead to `value`."""
        if type(value) in _SCALARS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # ends cycles
            self._copies[id(value)] = self._make(value, depth)
        return self._copies[id(value)]

    def _make(self, value: Any, depth: int) -> Any:
        if is_a(value, "lightning", "_IndexBatchSamplerWrapper"):
            return self.copy(value._batch_sampler)
        if (order := accelerate.last_shuffle(value, self._loader)) is not None:
            return order
        if type(value) in (list, tuple, set, deque):
            if set(map(type, value)) <= _SCALARS:
                return copy.copy(value)
            return type(value)(self.copy(item, depth) for item in value)
        if isinstance(value, dict):
            twin = copy.copy(value)
            for key, item in value.items():
                twin[key] = self.copy(item, depth)
            return twin
        if host.is_tensor(value):
            return value.detach().clone()
        if isinstance(value, np.ndarray):
            return value.copy() if value.flags.writeable else value
        if is_a(value, "torch", "Generator"):
            return objects.copy_generator(value)
        if _is_generator(value):
            return copy.deepcopy(value)
        if isinstance(value, Iterator) and not hasattr(value, "__dict__"):
            raise UnknownOrderError("the sampler takes its indices from an iterator that it keeps")
        if samplers.is_one(value):
            depth = 0
        if depth > _DEEPEST or (depth and _is_shared(value)):
            return value
        try:
            twin = self._copies[id(value)] = copy.copy(value)
        except (TypeError, RuntimeError):  # a lock or a process group, which no pass changes
            return value
        if twin is not value:
            for name, item in attributes_of(value).items():
                object.__setattr__(twin, name, self._attribute(name, item, depth))
        return twin

    def _attribute(self, name: str, item: Any, depth: int) -> Any:
        if is_a(item, "lightning", "_DatasetSamplerWrapper"):
            if item._sampler_list is not None:
                return _Recorded(item._sampler_list)
            return _Recorded(replay(item._sampler, None, self._most))
        if name in samplers.DATASET_NAMES:
            return item
        return self.copy(item, 0 if name in samplers.INNER_NAMES else depth + 1)


def _is_shared(value: Any) -> bool:
    """A copy with a finalizer would release what the original still uses."""
    return callable(value) or hasattr(value, "__del__") or is_a(value, "torch", "Dataset")


def _is_generator(value: Any) -> bool:
    if isinstance(value, random.Random):
        return not isinstance(value, random.SystemRandom)
    return is_a(value, "numpy", "Generator", "RandomState") or is_a(value, "torch", "Generator")


def _unchanged(before: Any, after: Any, seen: set[tuple[int, int]]) -> bool:
    """Compares two copies that `_Copier` made."""
    if before is after or (id(before), id(after)) in seen:
        return True
    if type(before) is not type(after):
        return False
    if type(before) in _SCALARS or isinstance(before, set | range | np.generic):
        return bool(before == after)
    seen.add((id(before), id(after)))
    if host.is_tensor(before):
        return bool(before.equal(after))
    if is_a(before, "torch", "Generator"):
        return bool(before.get_state().equal(after.get_state()))
    if isinstance(before, np.ndarray):
        return bool(before.shape == after.shape and before.tobytes() == after.tobytes())
    if _is_generator(before):
        return pickle.dumps(before) == pickle.dumps(after)
    if isinstance(before, list | tuple | deque):
        pairs = zip(before, after, strict=False)
        return len(before) == len(after) and all(_unchanged(*pair, seen) for pair in pairs)
    if not isinstance(before, dict):
        before, after = attributes_of(before), attributes_of(after)
    return before.keys() == after.keys() and all(
        _unchanged(item, after[key], seen) for key, item in before.items()
    )
