"""Plans what the guard does for a plain collective. csrc/guard/route.h carries it out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from commcheck._guard.intercept.data_mode import DataCheck
from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.model import layouts
from commcheck._guard.model.descriptions import Description, describe
from commcheck._guard.model.groups import Group
from commcheck._guard.model.journal import CallSequence
from commcheck._guard.model.modes import modes
from commcheck._guard.model.sites import Site
from commcheck._native.guard import Completion, Route
from commcheck._status import findings
from commcheck._torch import gloo
from commcheck._torch.interception import (
    CallPlan,
    Dispatched,
    is_capturing,
    wait_after_backward,
)

if TYPE_CHECKING:
    from torch import Tensor


class CallFacts(NamedTuple):
    group: Group
    collectives: CallSequence
    on_gloo: bool  # and on the CPU
    description: Description


def examine(guard: RankGuard, call: Dispatched) -> CallFacts | None:
    """None for a call that has nothing to compare."""
    name, process_group, inputs, outputs, peer, reduction, _, _, extra = call
    group = guard.groups.get(id(process_group)) or guard.open(process_group)
    tensors = inputs or outputs
    device = "meta" if not tensors else "cpu" if tensors[0].is_cpu else tensors[0].device.type
    if group is None or device == "meta":
        return None
    collectives, reader = group.sequence_for(device)
    if device == "cuda" and is_capturing():
        guard.coverage.stand_down(
            collectives, "a CUDA graph is being recorded, and replays are not seen"
        )
    on_gloo = reader in (layouts.GLOO, layouts.OLD_GLOO)
    if (
        collectives.unchecked
        or _is_refused(call, len(group.ranks))
        or (on_gloo and _gloo_refuses(call))
    ):
        return None
    specs = _specs(inputs)
    description = describe(
        *(name, reader, group.ranks, group.group_rank, peer, reduction, specs),
        specs if outputs is inputs else _specs(outputs),
        tuple(map(tuple, extra)) if name == "all_to_all_single" else (),
    )
    return description and CallFacts(group, collectives, on_gloo, description)


def plan(guard: RankGuard, call: Dispatched, site: Site) -> CallPlan | None:
    if (facts := examine(guard, call)) is None:
        return None
    group, sequence, on_gloo, description = facts
    if sequence.backend == "gloo" and call.reduction not in (None, "", "SUM"):
        call = _as_gloo_reduces(call, site)
    data = None
    if modes.data and not call.call.endswith("barrier"):
        data = DataCheck(guard, call, group, sequence.backend, site)
    guard.faults.check(sequence)
    # DDP waits for its calls in C++, where no error could reach it.
    awaited_in_cpp = site.from_autograd and call.call == "all_reduce"
    hold = call.synchronous and modes.strict
    route = Route(
        journal=guard.journal,
        works=guard.works,
        subject=sequence.subject(description, site),
        group=group.reference,
        completion=_completion(call.call, on_gloo),
        timeout=_timeout(call),
        plain=not (modes.strict or description.flaw),
        compare=guard.contained(guard.hold if hold else guard.compare),
        react=guard.contained(guard.react),
        explain=guard.contained(guard.explain),
        on_followed=wait_after_backward if awaited_in_cpp else None,
        then=data.then if data else None,
    )
    guard.timing.plan(route, call, site, sequence, description)
    return CallPlan(
        route, repeatable=not guard.faults.undelivered, around=data.around if data else None
    )


def _as_gloo_reduces(call: Dispatched, site: Site) -> Dispatched:
    """Or data mode would take a bug of torch's for corruption."""
    if not gloo.only_sums(call.call):
        return call
    text = (
        f"{call.call} at {site.text} asks for {call.reduction}, but returns the sum: this torch's "
        "Gloo ignores the operation\n  Use a later torch, or commcheck.safe_reduce_scatter."
    )
    findings.warn("ignored_reduction", text, topic=site.place)
    return call._replace(reduction="SUM")


def _is_refused(call: Dispatched, size: int) -> bool:
    """Whether the backend is sure to raise before it sends anything. The program may go on."""
    name, inputs, outputs = call.call, call.inputs, call.outputs
    if name == "all_to_all":
        return len(inputs) != size or len(outputs) != size
    if name == "all_to_all_single":
        return any(
            len(splits) != size or sum(splits) != len(tensor) if splits else len(tensor) % size
            for tensor, splits in zip([*inputs, *outputs], call.extra, strict=True)
            if tensor.dim()
        )
    parts, own = (outputs, inputs) if "gather" in name else (inputs, outputs)
    if name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        return parts[0].numel() != own[0].numel() * size
    listed = name in ("all_gather", "reduce_scatter") or (name in ("gather", "scatter") and parts)
    return bool(listed) and len(own) == 1 and len(parts) != size


def _gloo_refuses(call: Dispatched) -> bool:
    name, tensors = call.call, [*call.inputs, *call.outputs]
    if name not in ("all_gather", "gather", "scatter", "all_to_all_single"):
        return False
    if any(each.is_sparse for each in tensors):
        return True
    if name == "all_to_all_single":
        # With more dimensions, it may take channels_last.
        is_strided = any(each.dim() < 4 and not each.is_contiguous() for each in tensors)
        return is_strided and not gloo.has("strided all_to_all_single")
    return len({(each.dtype, each.shape) for each in tensors}) > 1


def _completion(name: str, on_gloo: bool) -> Completion:
    if name == "monitored_barrier":
        return Completion.RETURN
    if not on_gloo:
        return Completion.NOTHING
    return Completion.WAIT if name.startswith("reduce_scatter") else Completion.PROGRESS


def _timeout(call: Dispatched) -> float | None:
    if call.timeout <= 0:
        return None
    # The program has chosen this barrier to hear of late ranks itself.
    return math.inf if call.call == "monitored_barrier" else call.timeout / 1000


def _specs(tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], ...]:
    try:
        return tuple(
            [
                (t.dtype, _plain(t.shape), None if t.is_sparse else _plain(t.stride()))
                for t in tensors
            ]
        )
    except RuntimeError:  # a layout without strides, or a nested tensor
        return tuple([(t.dtype, (), None) for t in tensors])


def _plain(sizes: Sequence[Any]) -> tuple[int, ...]:
    """Under `torch.jit.trace`, sizes are tensors."""
    return tuple(map(int, sizes))
