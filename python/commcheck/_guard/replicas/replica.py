"""This rank's copy of parameters that other ranks hold too, and when to compare it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch

from commcheck._guard.adapters.ddp import WrappedModel
from commcheck._guard.replicas.checksums import Checksums
from commcheck._guard.replicas.drift import BYPASSED, REDUCED, UNSYNCED, Onset
from commcheck._torch import sharding, wraps_other_tensors
from commcheck._torch.interception import unobserved, version_of

_PROBE = 256  # elements


class Sample(NamedTuple):
    replica: Replica
    moment: str  # the same on all ranks, and empty at the end
    steps: int
    progress: tuple[int, int]
    source: int
    # Those of the parameters, then pairs that must be equal. None if the rank cannot vouch.
    checksums: Checksums | None


class _AfterStep(NamedTuple):
    """Shows whether the program changes the parameters later, as by loading the best ones."""

    ids: Collection[int]
    versions: int
    probed: int  # the id of one of them: a change through `.data` has no version
    probe: torch.Tensor


@dataclasses.dataclass(eq=False)
class Replica:
    key: str  # the same on all its ranks
    title: str
    ranks: Sequence[int]
    names: dict[int, str]  # of the parameters, by id
    parameters: Callable[[], list[Any]]  # all that are left of them, and maybe others
    largest: tuple[int, ...]  # the shape of one of them
    model: WrappedModel | None = None
    off: bool = False
    steps: int = 0
    source: int = REDUCED
    is_averaged: bool = False  # whether the program sends what may be the parameters
    onset: Onset | None = None
    last_equal: int = -1

    def __post_init__(self) -> None:
        self._progress = 0, -1  # DDP's reductions, and the steps since the last
        self._due = 0
        self._optimizers: set[int] = set()  # that have had their turn in this step
        self._after: dict[int, _AfterStep] = {}  # by optimizer

    def before_step(self, optimizer: int) -> Sample | None:
        """Now the parameters are those of the forward pass: a sharded optimizer has shared them."""
        if self._optimizers and optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            return None
        self._optimizers = {optimizer}
        self._advance()
        sample, position = None, sum(self._progress)
        if position >= self._due and not self.off:
            self._due = next_due(position)
            sample = self._sample("{}+{}".format(*self._progress), self._own())
        self.steps += 1
        return sample

    def after_step(self, optimizer: int, stepped: list[Any]) -> None:
        own = [each for each in stepped if id(each) in self.names]
        last = self._after.get(optimizer)
        probed = next((each for each in own if id(each) == last.probed), None) if last else None
        if last is None or probed is None or len(own) != len(last.ids):
            if len(self._after) >= 1024 or not own:
                self._after.clear()
                return
            ids: Collection[int] = set(map(id, own))
            probed = min(own, key=lambda each: abs(sharding.local_part(each).numel() - _PROBE))
        else:
            ids = last.ids
        with unobserved():
            probe = _probe(probed).clone()
            self._after[optimizer] = _AfterStep(ids, sum(map(version_of, own)), id(probed), probe)

    def at_end(self) -> Sample | None:
        was_off, self.off = self.off or self._is_exempt(), True
        if was_off or not (self.steps or (self.model and self.model.count_reductions())):
            return None
        own = self._own()
        probes = []
        by_id = {id(each): each for each in own}
        with unobserved():
            for ids, versions, probed, probe in self._after.values() if own else ():
                if versions != sum(version_of(by_id[each]) for each in ids):
                    return self._sample("", [])
                probes += [probe, _probe(by_id[probed])]
        return self._sample("", own if probes or not self.steps else [], probes)

    def note_call(self, tensor: torch.Tensor) -> None:
        """Local SGD sends each parameter or its change, or many of them in one flat tensor."""
        flat = tensor.dim() == 1 and tensor.numel() >= max(2, torch.Size(self.largest).numel())
        self.is_averaged |= flat or tensor.shape == self.largest

    def _advance(self) -> None:
        reductions, steps_since = self._progress
        if (model := self.model) is None:
            self._progress = 0, steps_since + 1
            return
        # One rank may take a step that changes nothing, so DDP's own calls set the pace.
        count = model.count_reductions()
        self._progress = count, 0 if count > reductions else steps_since + 1
        if self.steps and not (count > reductions and model.last_was_whole):
            self.source = max(self.source, UNSYNCED if model.forwarded else BYPASSED)
        model.forwarded = False
        self.off = self.off or self._is_exempt()

    def _is_exempt(self) -> bool:
        if self.model is None:
            return False
        by_design = self.source != REDUCED and (self.is_averaged or bool(self.model.hooks()))
        return by_design or self.model.may_differ()

    def _own(self) -> list[Any]:
        """Empty if some have been replaced, or cannot be read."""
        found = {id(each): each for each in self.parameters()}
        own = [found[each] for each in self.names if each in found]
        return own if len(own) == len(self.names) and all(map(is_comparable, own)) else []

    def _sample(self, moment: str, own: list[Any], probes: Sequence[Any] = ()) -> Sample:
        with unobserved():
            tensors = [*(sharding.local_part(each).detach() for each in own), *probes]
            checksums = Checksums(tensors) if own else None
        return Sample(self, moment, self.steps, self._progress, self.source, checksums)


def next_due(step: int) -> int:
    """1, 2, 4 and so on to 1,024, then every 1,024, and from 8,192 eight times a doubling."""
    size = 1 << max(step.bit_length() - 1, 0)
    gap = size if step < 1024 else max(1024, size // 8)
    return (step // gap + 1) * gap


def is_comparable(parameter: Any) -> bool:
    tensor = sharding.local_part(parameter)
    if wraps_other_tensors(tensor) or tensor.layout is not torch.strided or tensor.is_quantized:
        return False
    has_memory = tensor.is_cpu or tensor.is_cuda
    return bool(has_memory and (not tensor.numel() or tensor.untyped_storage().nbytes()))


def _probe(parameter: Any) -> torch.Tensor:
    tensor: torch.Tensor = sharding.local_part(parameter).detach()
    if not tensor.untyped_storage().nbytes():  # freed until it is needed
        return torch.empty(0)
    return tensor if tensor.numel() <= 16 * _PROBE else tensor.flatten()[:_PROBE]
