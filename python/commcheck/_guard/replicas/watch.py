"""Follows a rank's replicated models through their optimizers' steps."""

from __future__ import annotations

import collections
import functools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from commcheck import _torch
from commcheck._base import on_main_thread
from commcheck._guard.adapters.adapter import Adapter
from commcheck._guard.adapters.ddp import WrappedModel
from commcheck._guard.compare.shared_state import SharedState
from commcheck._guard.model.descriptions import fingerprint
from commcheck._guard.model.label import PARAMETERS, Label, unwrapped
from commcheck._guard.replicas.comparison import Comparisons
from commcheck._guard.replicas.meshes import find_replicated
from commcheck._guard.replicas.replica import Replica
from commcheck._torch.interception import Dispatched, forget_routes, in_backward, is_capturing

_ADAPTER = Adapter("the replicas of a model", "torch", {})


def follow_optimizers(current: Callable[[], ReplicaWatch | None]) -> None:
    def hook_for(step: Callable[[ReplicaWatch, Any], None]) -> Callable[..., None]:
        @_torch.unseen_by_compiler
        def hook(optimizer: Any, *_: object) -> None:
            if watch := current():
                _ADAPTER.attempt(step, watch, optimizer)

        return hook

    register_optimizer_step_pre_hook(hook_for(ReplicaWatch.before_step))
    register_optimizer_step_post_hook(hook_for(ReplicaWatch.after_step))


class _Stepper:
    """What is known of one optimizer."""

    def __init__(self, on_meshes: list[Replica]) -> None:
        self.on_meshes = on_meshes
        self.replicas: list[Replica] = []
        self.known_models = -1
        self.is_stepping = False


class ReplicaWatch:
    def __init__(self, shared: SharedState) -> None:
        self.pid = os.getpid()
        self._comparisons = Comparisons(shared, _ADAPTER.stand_down)
        self._replicas: list[Replica] = []
        self._models = 0
        self._steppers: dict[int, _Stepper] = {}  # by the optimizer's id
        self._made: collections.Counter[int] = collections.Counter()

    def add_model(self, ddp: Any, model: WrappedModel) -> None:
        module, ranks = model.module, _torch.global_ranks(ddp.process_group)
        own = {
            name: each
            for name, each in ddp.module.named_parameters()
            if id(each) in model.names and name not in model.ignored
        }
        for each in self._replicas:  # A new wrapper may have other ranks.
            each.off |= not each.names.keys().isdisjoint(model.names)
        if len(ranks) > 1 and own:
            replica = self._add(
                type(ddp.module).__name__,
                ranks,
                {id(each): unwrapped(name) for name, each in own.items()},
                lambda: list(found.parameters()) if (found := module()) is not None else [],
                ddp,
            )
            replica.model = model
            self._models += 1
            forget_routes()  # so that `note_call` hears of every place

    def note_call(self, call: Dispatched, label: Label | None) -> None:
        """At least once for each place and shape."""
        for replica in self._replicas:
            if replica.model is None:
                continue
            if label is None or label.kind != PARAMETERS:
                for tensor in call.inputs or call.outputs:
                    if tensor.is_floating_point() and not tensor.is_nested:
                        replica.note_call(tensor)
            elif label in replica.model.reduced:  # A hook may average within a part of the ranks.
                replica.off |= call.group.size() != len(replica.ranks)

    def before_step(self, optimizer: Any) -> None:
        if in_backward():  # Some parameters have had their step, and others not.
            return
        stepper = self._steppers.get(id(optimizer)) or self._meet(optimizer)
        if stepper.known_models != self._models:
            stepper.known_models, ids = self._models, set(map(id, _parameters(optimizer)))
            wrapped = [r for r in self._replicas if r.model and not ids.isdisjoint(r.names)]
            stepper.replicas = [*stepper.on_meshes, *wrapped]
        # A subclass's step may call that of its base.
        stepper.is_stepping = not stepper.is_stepping
        if not (stepper.replicas and stepper.is_stepping):
            return
        capturing = is_capturing()  # Its replays are not seen.
        for replica in stepper.replicas:
            replica.off |= capturing
            if not replica.off:
                self._comparisons.add(replica.before_step(id(optimizer)))
        if self._comparisons.on_gpu and not capturing:
            self._comparisons.send()

    def after_step(self, optimizer: Any) -> None:
        if (stepper := self._steppers.get(id(optimizer))) and not in_backward():
            stepper.is_stepping = False
            for replica in stepper.replicas:
                if not replica.off:
                    replica.after_step(id(optimizer), _parameters(optimizer))

    def close(self) -> None:
        for replica in self._replicas:
            self.end(replica)
        _ADAPTER.attempt(self._comparisons.close)

    def _meet(self, optimizer: Any) -> _Stepper:
        # The groups outlive the optimizer until its last comparison.
        parameters = functools.partial(_in_groups, optimizer.param_groups)
        on_meshes = [
            self._add("the model", ranks, names, parameters, optimizer)
            for ranks, names in find_replicated(parameters()).items()
        ]
        self._steppers[id(optimizer)] = stepper = _Stepper(on_meshes)
        _when_freed(optimizer, self._steppers.pop, id(optimizer), None)
        return stepper

    def _add(
        self,
        title: str,
        ranks: Iterable[int],
        names: dict[int, str],
        parameters: Callable[[], list[Any]],
        owner: object,
    ) -> Replica:
        """It is compared for the last time when its `owner` goes."""
        own = [each for each in parameters() if id(each) in names]
        shapes, ranks = [tuple(each.shape) for each in own], sorted(ranks)
        # The CPU and the GPU have different checksums.
        kind = fingerprint(shapes, [(str(each.dtype), each.is_cpu) for each in own])
        self._made[place := fingerprint(kind, ranks)] += 1
        key = f"{fingerprint(title, len(own), type(own[0]).__name__)}-{self._made[place]}/{place}"
        largest = max(shapes, key=lambda shape: torch.Size(shape).numel())
        replica = Replica(key, title, ranks, names, parameters, largest)
        self._replicas = [*(each for each in self._replicas if not each.off), replica]
        _when_freed(owner, _end_if_watched, weakref.ref(self), replica)
        return replica

    def end(self, replica: Replica) -> None:
        """After an error the ranks may have stopped anywhere."""
        failed = isinstance(getattr(sys, "last_value", None) or sys.exc_info()[1], Exception)
        if not (failed or is_capturing()):
            self._comparisons.add(_ADAPTER.attempt(replica.at_end))
        replica.off, replica.parameters = True, list


def _when_freed(owner: object, action: Callable[..., object], *arguments: object) -> None:
    finalizer: Any = weakref.finalize(owner, action, *arguments)
    finalizer.atexit = False


def _end_if_watched(watch: weakref.ref[ReplicaWatch], replica: Replica) -> None:
    """The collector may run it anywhere, so it takes no lock. The next step sends the sample."""
    # On another thread, work for the GPU could break a CUDA graph that is being recorded.
    if (found := watch()) and found.pid == os.getpid() and on_main_thread():
        found.end(replica)
    replica.off, replica.parameters = True, list


def _parameters(optimizer: Any) -> list[Any]:
    return _in_groups(optimizer.param_groups)


def _in_groups(groups: list[dict[str, Any]]) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]
