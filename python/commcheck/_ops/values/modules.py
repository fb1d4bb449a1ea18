"""torch's modules as nodes: structure, parameters, buffers and attributes."""

import argparse
import enum
import functools
import sys
import types
from collections.abc import Mapping, Set
from typing import Any, NamedTuple

from commcheck._buffers import host
from commcheck._ops.classes import is_a
from commcheck._ops.values.arrays import is_array
from commcheck._ops.values.code import CODE, is_library_class
from commcheck._ops.values.node import Fields, Node, name_class
from commcheck._ops.values.scalars import is_plain
from commcheck._torch import objects, sharding

# Their own attributes describe this rank.
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel")
_SETTINGS = (*CODE, enum.Enum, argparse.Namespace, types.SimpleNamespace)
_STATISTICS = ("running_", "num_batches_tracked")


class _InFsdp(NamedTuple):
    """A module whose flattened parameters are compared with the wrapper that has them."""

    module: Any


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return type(value) is _InFsdp or bool(torch and isinstance(value, torch.nn.Module))


def take_module_apart(module: Any) -> Node:
    in_fsdp = type(module) is _InFsdp or is_a(module, "torch", "FullyShardedDataParallel")
    module = module.module if type(module) is _InFsdp else module
    parameters, buffers, children = objects.members_of(module)
    flattened = {n for n, p in parameters.items() if in_fsdp and objects.is_fsdp_shard(p)}
    if in_fsdp:
        parameters = {n: p for n, p in parameters.items() if n not in flattened}
        children = {n: c if c is None else _InFsdp(c) for n, c in children.items()}
    parts = Fields.of(parameters | children)
    parts |= Fields.of(sharding.flat_shards_of(module))
    is_script = is_a(module, "torch", "ScriptModule")
    parts |= Fields.of({n: b for n, b in buffers.items() if not _is_statistic(module, n)})
    if is_script:
        parts |= Fields.of(objects.script_state_of(module))
    elif not is_a(module, "torch", "OptimizedModule", *_WRAPPERS):
        saved = objects.own_state_of(module)
        parts |= Fields.of(
            {n: s for n, s in saved.items() if n not in {*parameters, *buffers, *flattened}}
        )
        parts |= Fields.of({n: a for n, a in vars(module).items() if _counts(module, n, a)})
        parts[".__class__"] = type(module)
    parts[".<order>"] = [*parameters, *children]
    parts[".<frozen>"] = [n for n, p in parameters.items() if p is not None and not p.requires_grad]
    return Node(module.original_name if is_script else name_class(type(module)), parts)


def _is_statistic(module: Any, name: str) -> bool:
    """Whether each rank updates this buffer from its own batches."""
    if is_a(module, "torch", "ObserverBase", "FakeQuantizeBase"):
        return True
    normalises = hasattr(module, "momentum") or is_a(module, "torch", "ScriptModule")
    return normalises and name.startswith(_STATISTICS)


def _counts(module: Any, name: str, value: Any) -> bool:
    """Whether an attribute describes the model, rather than this rank or its last batch."""
    if name in _bookkeeping() or name == "device" or is_a(value, "torch", "device", "ProcessGroup"):
        return False
    if is_a(module, "torchmetrics", "Metric") and (name[:1] == "_" or name in module.metric_state):
        return False
    if host.is_tensor(value) and (objects.is_computed(value) or sharding.is_view_of_flat(value)):
        return False
    if name[:1] != "_":
        return True
    return _is_setting(value, own_class=not is_library_class(type(module)))


def _is_setting(value: Any, own_class: bool) -> bool:
    """Libraries keep trainers, handles, caches and tables by id() in private attributes."""
    if isinstance(value, Mapping):
        return all(type(key) is str and _is_setting(item, own_class) for key, item in value.items())
    if isinstance(value, list | tuple | Set):
        return all(_is_setting(item, own_class) for item in value)
    if is_array(value):
        return own_class
    if is_plain(value) or isinstance(value, _SETTINGS) or is_a(value, "torch", "dtype"):
        return True
    return not is_library_class(type(value))


@functools.cache
def _bookkeeping() -> frozenset[str]:
    """What every module has, such as its hooks, which often log on one rank."""
    return frozenset(vars(sys.modules["torch"].nn.Module())) - {"training"} | {
        "_compiled_call_impl"
    }
