"""Plans what the guard does for a plain collective. csrc/guard/route.h carries it out."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from commcheck._guard.compare import payloads
from commcheck._guard.compare.payloads import Digests
from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.model import layouts
from commcheck._guard.model.descriptions import Description, describe
from commcheck._guard.model.groups import Group
from commcheck._guard.model.journal import CallSequence
from commcheck._guard.model.modes import modes
from commcheck._guard.model.sites import Site
from commcheck._native.guard import Completion, Entry, Followed, Route, State
from commcheck._torch.interception import (
    CallPlan,
    Dispatched,
    is_capturing,
    plain_get_future,
    plain_wait,
    wait_after_backward,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import Work

nan_finder = payloads.NanFinder()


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
    then = None
    if modes.data:
        readable = payloads.is_readable(call)
        if call.reduction is not None and readable:
            nan_finder.inspect(call, site, guard.rank)
        if payloads.has_digests(call):
            # The process does not wait for a daemon's call, whose callback would then abort it.
            awaited = on_gloo and not threading.current_thread().daemon
            seen = readable and (call.synchronous or awaited)
            digests = Digests(call, group.ranks, group.group_rank, seen)
            then = guard.contained(_verify_when_done, guard, call, digests)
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
        then=then,
    )
    return CallPlan(route, repeatable=not (modes.data or guard.faults.undelivered))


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
        return any(each.dim() < 4 and not each.is_contiguous() for each in tensors)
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


def _verify_when_done(
    guard: RankGuard,
    call: Dispatched,
    digests: Digests,
    entry: Entry,
    work: Work | None,
    followed: Followed | None,
) -> None:
    """The digests are taken before the program can touch the result."""
    if not digests.readable:
        verify(guard, entry, digests, hold=False)
    elif followed is None or work is None:
        try:
            if work is not None:
                plain_wait(work)
        except RuntimeError:
            return  # the program's own wait raises it again
        verify(guard, entry, digests, modes.strict)
    elif call.synchronous:
        followed.then = guard.contained(verify, guard, entry, digests, modes.strict)
    else:
        # Gloo runs callbacks before it wakes `Work.wait`, but after it wakes the future's waiters.
        def on_gloo_thread(future: Any) -> Any:
            result = future.value()
            guard.contained(verify, guard, entry, digests, False, False)()
            return result

        followed.future = plain_get_future(work).then(on_gloo_thread)


def verify(
    guard: RankGuard, entry: Entry, digests: Digests, hold: bool, may_wait: bool = True
) -> None:
    if digests.readable and digests.name.startswith("all_reduce"):
        nan_finder.infected = bool(payloads.find_nan(digests.outputs))
    sequence = guard.journal.digests_of(entry.sequence)
    result = guard.journal.add(
        sequence.subject(digests.describe(), entry.site), entry.number, State.DONE
    )
    if may_wait:
        (guard.hold if hold else guard.compare)(result)
    else:
        guard.compare_later(result)
