"""Chooses when a collective's values are read, and posts what was found."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from commcheck._buffers.cuda import wait_for_gpu
from commcheck._guard.adapters import scaler
from commcheck._guard.compare.payloads import Digests
from commcheck._guard.data import readings
from commcheck._guard.data.collector import Collector
from commcheck._guard.data.nonfinite import NonfiniteFinder
from commcheck._guard.data.reductions import Reduced, SumPlan
from commcheck._guard.data.unread import LateResult, Payload, UnreadResults, overlap
from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.model.groups import Group
from commcheck._guard.model.modes import modes
from commcheck._guard.model.sites import Site
from commcheck._native.guard import Entry, Followed, State
from commcheck._torch.interception import (
    Dispatched,
    after_coalescing,
    follow_functional_waits,
    in_backward,
    is_capturing,
    is_coalescing,
    plain_get_future,
    plain_wait,
    premultiplier,
    wait_after_backward,
)

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import Work

T = TypeVar("T")
Finish: TypeAlias = "Callable[..., None]"  # gets the outputs, and whether to hold and to wait

unread = UnreadResults()
_collector = Collector()
_finder = NonfiniteFinder()
_launching = threading.local()


@functools.cache
def start() -> None:
    scaler.ADAPTER.attempt(scaler.follow, _finder.note_scaling, _finder.note_update)


def close() -> None:
    _launching.work = None
    _collector.close()
    unread.clear()
    _finder.forget()


class DataCheck:
    """For a collective and its repetitions: `around` runs the route, which calls `then`."""

    def __init__(
        self, guard: RankGuard, call: Dispatched, group: Group, backend: str, site: Site
    ) -> None:
        self._guard, self._backend, self._site = guard, backend, site
        self._ranks, self._group_rank = group.ranks, group.group_rank
        self._is_dense = all(map(readings.is_plain, [*call.inputs, *call.outputs]))
        self._sums = None
        if call.reduction is not None:
            self._sums = SumPlan(call, len(group.ranks), group.group_rank, backend, site)
        self._begin = guard.contained(self._read_inputs)
        self.then = guard.contained(self._when_launched)

    def around(self, call: Dispatched, run: Callable[[], T]) -> T:
        outer = getattr(_launching, "call", None)  # a signal's handler may make a call too
        try:
            _launching.call = _launching.work = None
            self._begin(call)
            return run()
        finally:
            _launching.call = outer

    def _read_inputs(self, call: Dispatched) -> None:
        payload: Payload
        inspect = None
        if plan := self._sums:
            seed = int(self._guard.exchange.run[:16] or "0", 16)
            factor = plan.factor(premultiplier() if plan.reduction == "PREMUL_SUM" else None)
            payload, step = Reduced(plan, call, seed, factor), _finder.step
            in_step = step is not None and (not step.updated or in_backward())
            inspect = functools.partial(_finder.inspect, payload, self._guard.rank, step, in_step)
            if len(call.outputs) > 1 and payload.readable:
                payload.readable = not overlap(call.outputs)
        else:
            payload = Digests(call, self._ranks, self._group_rank, self._is_dense)
        if self._is_dense:
            unread.begin(payload, [*call.inputs, *call.outputs])
        _launching.call = call, payload, inspect

    def _when_launched(self, entry: Entry, work: Work | None, followed: Followed | None) -> None:
        if _launching.call is None:
            return
        call, payload, inspect = _launching.call
        finish = self._guard.contained(verify, self._guard, entry, payload, inspect)
        outputs, coalescing = call.outputs, is_coalescing(call.group)
        if self._is_dense and (coalescing or not call.synchronous):
            unread.add(payload, outputs)
        if coalescing:  # It has not run yet.
            ended = self._guard.contained(self._when_waited, payload, outputs, finish)
            after_coalescing(call.group, ended)
        elif not self._is_dense:
            finish(outputs)
        elif call.synchronous and followed:
            followed.then = functools.partial(finish, outputs, modes.strict)
        elif call.synchronous:
            try:
                if work is not None:
                    plain_wait(work)  # On a GPU this only orders streams.
            except RuntimeError:
                return  # the program's own wait raises it again
            finish(outputs, modes.strict)
        elif followed and work is not None and not followed.opaque:
            # The process does not wait for a daemon's call, whose callback would then abort it.
            if threading.current_thread().daemon:
                payload.readable = False
                finish(outputs)
            else:
                # Gloo runs callbacks before it wakes `Work.wait`, but after a future's waiters.
                followed.future = _chained(plain_get_future(work), finish, outputs)
        else:
            self._when_waited(payload, outputs, finish, work)
            is_ddp = self._site.from_autograd and call.call == "all_reduce"
            if work is not None and is_ddp and self._backend == "nccl":
                wait_after_backward(work)  # DDP's own wait cannot be seen

    def _when_waited(
        self, payload: Payload, outputs: Sequence[Tensor], finish: Finish, work: Work | None
    ) -> None:
        if work is None or not outputs or not self._is_dense:
            payload.readable &= not outputs or self._backend == "nccl"  # which has used this stream
            finish(outputs, False)
            return
        follow_functional_waits(_around_functional_wait)
        _launching.work = work  # Until the call returns only C++ has it, and its id would change.
        unread.await_wait(work, LateResult(payload, outputs, finish, self._backend == "nccl"))


def _chained(future: Any, finish: Finish, outputs: Sequence[Tensor]) -> Any:
    held = [outputs]  # A future keeps its callback.

    def read(done: Any) -> Any:
        tensors, result = held.pop(), done.value()
        finish(tensors, False, False)
        return result

    return future.then(read)


def wait(work: Work, plain: Callable[[], T]) -> T:
    """`plain` is the program's wait for a work whose results may be unread."""
    return _read_after(plain, unread.of_work(work))


def _around_functional_wait(tensor: Tensor, plain: Callable[[], T]) -> T:
    late = unread.of_tensor(tensor)
    return _read_after(plain, [late]) if late else plain()


def _read_after(plain: Callable[[], T], results: list[LateResult]) -> T:
    taken = [(late, late.take()) for late in results]
    _launching.work = None
    returned = plain()
    for late, outputs in taken:
        if late.future is not None:
            late.future.wait()  # orders this stream after the reading
        elif outputs is not None:
            late.finish(outputs)
    return returned


def future_of(work: Work) -> Any:
    """Whoever waits for it, waits for the reading too."""
    future = plain_get_future(work)
    for late in unread.of_work(work):
        if late.future is None:
            outputs = late.take()
            if outputs is None or not late.chains or is_capturing():
                late.payload.readable = False
                continue
            late.future = _chained(future, late.finish, outputs)
        future = late.future
    return future


def verify(
    guard: RankGuard,
    entry: Entry,
    payload: Payload,
    inspect: Callable[[], None] | None,
    outputs: Sequence[Tensor],
    hold: bool = False,
    may_wait: bool = True,
) -> None:
    """Reads a result that is complete, and that the program has had no chance to change."""
    if outputs and outputs[0].is_cuda and is_capturing():
        payload.readable = False
    payload.read(outputs)
    unread.end(payload)
    if hold and outputs and not payload.done():
        wait_for_gpu(payload.done, outputs[0].get_device(), None)
    post(guard, entry, payload, inspect, hold and payload.readable, may_wait)


def post(
    guard: RankGuard,
    entry: Entry,
    payload: Payload,
    inspect: Callable[[], None] | None,
    hold: bool,
    may_wait: bool,
) -> None:
    if not payload.done():
        _collector.add(functools.partial(_post_if_done, guard, entry, payload, inspect))
        return
    if inspect:
        inspect()
    description, sequence = payload.describe(), guard.journal.digests_of(entry.sequence)
    result = guard.journal.add(sequence.subject(description, entry.site), entry.number, State.DONE)
    if description.sums:
        result.previous = description.sums.tolerance
    if may_wait:
        (guard.hold if hold else guard.compare)(result)
    else:
        guard.compare_later(result)


def _post_if_done(
    guard: RankGuard, entry: Entry, payload: Payload, inspect: Callable[[], None] | None
) -> bool:
    try:
        if not payload.done():
            return False
    except RuntimeError:  # The device has failed, which the program will hear from torch.
        return True
    guard.contained(post)(guard, entry, payload, inspect, False, False)
    return True
