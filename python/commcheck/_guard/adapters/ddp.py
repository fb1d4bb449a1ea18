"""DistributedDataParallel: what its buckets and broadcasts hold."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from commcheck._guard.adapters.adapter import Adapter, Variables
from commcheck._guard.model.label import (
    PARAMETERS,
    Label,
    end_to_end,
    of_parts,
    scope_of,
    unwrapped,
)
from commcheck._torch import untraced, wraps_other_tensors

_MARK = "_commcheck_bucket"


class WrappedModel:
    """It refers to no tensor: `swap_tensors` refuses even a weak reference."""

    def __init__(self, ddp: Any, parameters: list[Any], is_sparse: bool) -> None:
        self.ddp = weakref.ref(ddp)
        self.module = weakref.ref(ddp.module)
        everything = {id(each): name for name, each in ddp.module.named_parameters()}
        self.names = {id(each): everything.get(id(each), "?") for each in parameters}
        self.scope = scope_of(self.names.values())
        self.ignored = set(ddp.parameters_to_ignore)
        self.whole = scope_of(everything.values())
        self.is_sparse = is_sparse
        self.buckets = 0  # that are marked
        self.reduced: set[Label] = set()  # the buckets of the latest backward pass
        self.last_was_whole = False
        self._reductions = 0
        self.forwarded = False  # through the wrapper, until somebody resets it

    def mark_buckets(self, reducer: Any) -> None:
        """The reducer is locked during a backward pass, so they cannot be looked up then."""
        if self.is_sparse:  # torch lists no buckets if one has no tensor
            return
        with _Originals():
            buckets = reducer._get_zeros_like_grad_buckets()
        self.buckets = len(buckets)
        for bucket in buckets:
            sizes = [(self.names.get(id(each), "?"), each.numel()) for each in bucket.parameters()]
            label = of_parts(end_to_end(sizes), self.scope, whole=self.whole)
            setattr(bucket.buffer(), _MARK, _Mark(self, label))

    def count_reductions(self) -> int:
        """The backward passes in which gradients were reduced. Call it between two passes."""
        if self.reduced:
            self._reductions += 1
            self.last_was_whole = len(self.reduced) >= self.buckets
            self.reduced.clear()
        return self._reductions

    def may_differ(self) -> bool:
        """Under `join` the ranks take different steps, and in local SGD their own."""
        joins = (ddp := self.ddp()) is not None and ddp._join_config.enable
        return joins or any("localSGD" in each for each in self.hooks())

    def hooks(self) -> set[str]:
        """The modules of the hooks that may leave ranks with different gradients."""
        hooks = ddp._comm_hooks if (ddp := self.ddp()) is not None else ()
        modules = {str(getattr(hook, "__module__", "")) for hook, _ in hooks}
        return {each for each in modules if not each.endswith(".default_hooks")}


class _Mark:
    def __init__(self, model: WrappedModel, label: Label | None) -> None:
        self.model, self.label = model, label

    def __reduce__(self) -> Any:
        """A hook may keep a bucket in a state that is saved or copied."""
        return tuple, ()


class _Originals(TorchDispatchMode):
    """Makes `zeros_like` return its argument: the bucket itself, and at no cost in memory."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # that would import it

    @untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.ops.aten.zeros_like.default else func(*args, **kwargs or {})


def follow(on_model: Callable[[Any, WrappedModel], None]) -> None:
    models: weakref.WeakKeyDictionary[Any, WrappedModel] = weakref.WeakKeyDictionary()
    wrapper: Any = DistributedDataParallel
    reducer: Any = dist.Reducer
    build, rebuild = wrapper._ddp_init_helper, reducer._rebuild_buckets

    def note(ddp: Any, parameters: list[Any], sparse: list[bool], is_copy: bool) -> None:
        if any(map(wraps_other_tensors, parameters)):
            return
        model = models[ddp.reducer] = WrappedModel(ddp, parameters, any(sparse))
        model.mark_buckets(ddp.reducer)
        if not is_copy:  # which one rank may make alone
            on_model(ddp, model)

    @untraced
    @functools.wraps(build)
    def build_and_note(ddp: Any, *args: Any, **kwargs: Any) -> Any:
        result = build(ddp, *args, **kwargs)
        is_copy = sys._getframe(1).f_code.co_name == "__setstate__"
        ADAPTER.attempt(lambda: note(ddp, args[0], args[1], is_copy))
        return result

    @untraced
    def rebuild_and_note(self: Any) -> Any:
        rebuilt = rebuild(self)
        if model := models.get(self):
            model.forwarded = True
            model.count_reductions()
            if rebuilt:
                ADAPTER.attempt(model.mark_buckets, self)
        return rebuilt

    wrapper._ddp_init_helper, reducer._rebuild_buckets = build_and_note, rebuild_and_note


def of_bucket(tensor: Any) -> Label | None:
    """Also notes that the bucket is being reduced."""
    if not (mark := getattr(tensor, _MARK, None)):
        return None
    mark.model.reduced.add(mark.label)
    label: Label | None = mark.label
    return label


def of_hook(variables: Variables, tensor: Any) -> Label | None:
    """A communication hook may send a copy of its bucket in another dtype."""
    for value in variables.values():
        if type(value) is dist.GradBucket and value.buffer().numel() == tensor.numel():
            return of_bucket(value.buffer())
    return None


def _of_initial_state(variables: Variables, tensor: Any) -> Label | None:
    module, ignored = variables["module"], variables["params_and_buffers_to_ignore"]
    buffers = module.named_buffers() if variables["broadcast_buffers"] else ()
    states = {n: each for n, each in [*module.named_parameters(), *buffers] if n not in ignored}
    return _of_states(states, tensor)


def _of_buffers(variables: Variables, tensor: Any) -> Label | None:
    ddp = variables["self"]
    own = variables["tensors"] is ddp.modules_buffers
    return _of_states(ddp.named_module_buffers, tensor) if own else None


def _of_states(states: dict[str, Any], tensor: Any) -> Label | None:
    key = tuple(states), tensor.dtype, tensor.numel()
    if key not in _broadcasts:
        if len(_broadcasts) >= 64:
            _broadcasts.clear()
        # Each dtype is sent by itself, and in several calls if there is much of it.
        sizes = [(n, each.numel()) for n, each in states.items() if each.dtype == tensor.dtype]
        parts = end_to_end(sizes) if sum(size for _, size in sizes) == tensor.numel() else ()
        names = tuple(unwrapped(name) for name, _ in sizes)
        _broadcasts[key] = Label(PARAMETERS, names, scope_of(states), parts) if names else None
    return _broadcasts.get(key)


_broadcasts: dict[object, Label | None] = {}

ADAPTER = Adapter(
    "DDP",
    "torch",
    {
        "torch.distributed.utils:_sync_module_states": _of_initial_state,
        "torch.nn.parallel.distributed:"
        "DistributedDataParallel._distributed_broadcast_coalesced": _of_buffers,
    },
)
