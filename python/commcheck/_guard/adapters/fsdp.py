"""`fully_shard` and FullyShardedDataParallel: which parameters a call holds."""

from __future__ import annotations

import weakref
from typing import Any

from commcheck._guard.adapters.adapter import Adapter, Variables
from commcheck._guard.model.label import Label, end_to_end, of_parts, scope_of
from commcheck._torch import sharding

_FLAT = "torch.distributed.fsdp._runtime_utils"

# By FSDP's parameter group or handle, and by what else a label depends on.
_labels: weakref.WeakKeyDictionary[Any, dict[object, Label | None]] = weakref.WeakKeyDictionary()
_scopes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _of_unshard(variables: Variables, tensor: Any) -> Label | None:
    group = variables["self"]
    return _of_group(group, group.fsdp_params, tensor)


def _of_reduction(variables: Variables, tensor: Any) -> Label | None:
    parameters = variables.get("fsdp_params_with_grad")
    return _of_group(variables["self"], parameters, tensor) if parameters else None


def _of_group(group: Any, parameters: list[Any], tensor: Any) -> Label | None:
    known, key = _labels.setdefault(group, {}), (tensor.numel(), *map(id, parameters))
    if key not in known:
        if not all(each._param_fqn for each in parameters):  # before the first forward pass
            return None
        if len(known) >= 64:
            known.clear()
        sizes = [(each._param_fqn, each.padded_sharded_param_size.numel()) for each in parameters]
        period = sum(size for _, size in sizes)
        # Not so for a tensor of some hook's, or where a parameter is sent in another form.
        fits = period and tensor.numel() % period == 0
        known[key] = of_parts(end_to_end(sizes), _scope(group), period) if fits else None
    return known[key]


def _scope(group: Any) -> int:
    context = sharding.context_of(group)
    if context not in _scopes:
        _scopes[context] = scope_of(
            str(parameter._param_fqn)
            for each in context.all_states
            for own in getattr(each, "_fsdp_param_groups", None) or [each._fsdp_param_group]
            for parameter in (own.fsdp_params if own else ())
        )
    return _scopes[context]


def _of_flat(variables: Variables, tensor: Any) -> Label | None:
    state, handle = variables["state"], variables["handle"]
    known, key = _labels.setdefault(handle, {}), tensor.numel()
    if key not in known:
        flat, order = handle.flat_param, state._exec_order_data
        if not (full_names := getattr(order, "param_to_fqn", None)):  # as above
            return None
        originals = (full_names[each][0] for each in flat._params or () if each in full_names)
        names = full_names.get(flat) or list(originals)
        shard = flat._sharded_size.numel()
        known[key] = None
        if len(names) >= len(flat._fqns) and key in (shard, flat._padded_unsharded_size.numel()):
            unused = iter(names)
            padding = zip(flat._is_padding_mask, flat._numels_with_padding, strict=True)
            sizes = [("" if is_padding else next(unused), size) for is_padding, size in padding]
            start = -shard * handle.rank if key == shard and handle.uses_sharded_strategy else 0
            if order not in _scopes:
                _scopes[order] = scope_of(name for row in full_names.values() for name in row)
            known[key] = of_parts(end_to_end(sizes, start), _scopes[order])
    return known[key]


ADAPTER = Adapter(
    "FSDP",
    "torch",
    {
        **{
            f"{package}._fsdp_param_group:FSDPParamGroup.{method}": reader
            for package in sharding.FULLY_SHARD
            for method, reader in [("unshard", _of_unshard), ("post_backward", _of_reduction)]
        },
        f"{_FLAT}:_unshard": _of_flat,
        f"{_FLAT}:_reduce_grad": _of_flat,
        f"{_FLAT}:_reduce_grad_no_shard": _of_flat,
    },
)
