"""What this release's Gloo can do, and plain collectives that work without the rest."""

import functools
from collections.abc import Callable
from typing import Any

from commcheck._base import LOOPBACK


def has(feature: str) -> bool:
    return feature not in _refused()


def only_sums(call: str) -> bool:
    """Whether this collective ignores its operation, and so takes a bitwise one on floats."""
    feature = f"bitwise {call.removesuffix('_coalesced')}"
    return call.startswith("reduce_scatter") and has(feature)


@functools.cache
def _refused() -> set[str]:
    """Tries each on a backend of one rank."""
    import torch
    import torch.distributed as dist

    kind: Any = dist.ProcessGroupGloo
    try:
        options = kind._Options()
        options._devices = [kind.create_device(LOOPBACK)]
        gloo = kind(dist.HashStore(), 0, 1, options)
    except RuntimeError:  # the real group will say why
        return {"bitwise reduce_scatter_tensor", "bitwise reduce_scatter"}
    one, other = torch.ones(2, 1, device="cpu")
    bitwise: Any = dist.distributed_c10d.ReduceScatterOptions()
    bitwise.reduceOp = dist.ReduceOp.BAND
    calls: dict[str, Callable[[], Any]] = {
        "avg": lambda: gloo.allreduce([one], dist.ReduceOp.AVG),
        "bfloat16": lambda: gloo.allreduce([one.bfloat16()]),
        "all_gather_into_tensor": lambda: gloo._allgather_base(one, other),
        "reduce_scatter_tensor": lambda: gloo._reduce_scatter_base(one, other),
        "reduce_scatter": lambda: gloo.reduce_scatter([one], [[other]]),
        "bitwise reduce_scatter_tensor": lambda: gloo._reduce_scatter_base(one, other, bitwise),
        "bitwise reduce_scatter": lambda: gloo.reduce_scatter([one], [[other]], bitwise),
        "all_to_all": lambda: gloo.alltoall([one], [other]),
        "strided all_to_all_single": lambda: gloo.alltoall_base(
            torch.ones(2, device="cpu"), torch.ones(4, device="cpu")[::2], [], []
        ),
    }
    refused = set()
    for name, call in calls.items():
        try:
            call().wait()
        except (RuntimeError, ValueError):
            refused.add(name)
    return refused


def all_gather_into(whole: Any) -> Callable[[Any], Any]:
    """Takes this rank's part of a flat tensor, on the default group and on any backend."""
    import torch.distributed as dist

    if whole.is_cpu and not has("all_gather_into_tensor"):
        return functools.partial(dist.all_gather, [*whole.tensor_split(dist.get_world_size())])
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return functools.partial(all_gather, whole)


def reduce_scatter_into(part: Any) -> Callable[[Any, Any], Any]:
    """Takes a flat tensor and the operation, on the default group and on any backend."""
    import torch.distributed as dist

    def as_later_gloo_does(whole: Any, op: Any) -> None:
        dist.all_reduce(total := whole.clone(), op)
        part.copy_(total.tensor_split(dist.get_world_size())[dist.get_rank()])

    if part.is_cpu and not has("reduce_scatter_tensor"):
        return as_later_gloo_does
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return functools.partial(reduce_scatter, part)
