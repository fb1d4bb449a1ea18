"""Finds the parameters of an optimizer that a device mesh or FSDP replicates."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from typing import Any

from torch import nn

from commcheck._guard.adapters.adapter import Variables, is_readable, own_dict, read_frame
from commcheck._guard.model.label import unwrapped
from commcheck._guard.replicas.replica import is_comparable
from commcheck._torch import objects, sharding
from commcheck._torch.interception import unobserved

_MOST_FRAMES = 40


def find_replicated(parameters: list[Any]) -> dict[tuple[int, ...], dict[int, str]]:
    """For each set of ranks, the names of the parameters that they share, by id."""
    is_flat = any(map(objects.is_fsdp_shard, parameters))
    if not (is_flat or any(map(sharding.is_dtensor, parameters))):
        return {}
    names: dict[int, str] = {}
    ranks: dict[int, tuple[int, ...]] = {}
    for model in _models_in_reach():
        for name, parameter in nn.Module.named_parameters(model):
            if len(name) > len(names.get(id(parameter), "")):  # the outermost model's
                names[id(parameter)] = name
        for module in model.modules() if is_flat else ():
            ranks |= sharding.flat_replicas_of(module)
    by_layout: dict[object, tuple[int, ...]] = {}
    found: dict[tuple[int, ...], dict[int, str]] = {}
    for position, parameter in enumerate(parameters):
        holders = ranks.get(id(parameter), ())
        if sharding.is_dtensor(parameter):
            if (layout := (id(parameter.device_mesh), parameter.placements)) not in by_layout:
                with unobserved():
                    by_layout[layout] = sharding.replicas_of(parameter)
            holders = by_layout[layout]
        if len(holders) > 1 and parameter.requires_grad and is_comparable(parameter):
            name = names.get(id(parameter), f"parameter {position} of the optimizer")
            found.setdefault(holders, {})[id(parameter)] = unwrapped(name)
    return found


def _models_in_reach() -> Iterable[nn.Module]:
    """An optimizer knows no names, but the functions that call it have the model."""
    models: dict[int, nn.Module] = {}

    def collect(variables: Variables, _: None) -> None:
        for value in [*variables.values(), *own_dict(variables.get("self")).values()]:
            for each in value[:64] if type(value) is list else [value]:
                if issubclass(type(each), nn.Module) and "_modules" in own_dict(each):
                    models[id(each)] = each

    for frame, _ in list(traceback.walk_stack(sys._getframe(2)))[:_MOST_FRAMES]:
        collect(frame.f_globals, None)
        if is_readable(frame):
            read_frame(frame, collect, None)
    return models.values()
