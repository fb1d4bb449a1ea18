"""For each collective: fill the buffers, make the call, and count what came out wrong."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import commcheck
from commcheck._buffers import host
from commcheck._cli.bench.measure.workspace import Workspace
from commcheck._cli.bench.plan import CHECKED, IN_PLACE, Case
from commcheck._torch import gloo

_OPS = {
    "sum": dist.ReduceOp.SUM,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
    "avg": dist.ReduceOp.AVG,
}


class TimedCall(NamedTuple):
    call: Callable[[], Any]
    """All that is timed."""
    count_wrong: Callable[[Any], int]
    """Takes what the call returned."""


class CallBuilder:
    """Prepares calls of one case. Each public method is the collective of that name."""

    def __init__(self, space: Workspace, case: Case, variant: str, timeout: float) -> None:
        self._space, self._variant, self._timeout = space, variant, timeout
        self._rank, self._ranks = space.group.rank, space.group.size
        self._count, self._root = case.count, case.root or 0
        self._dtype = case.dtype or "uint8"
        self._op = _OPS[case.op or "sum"]
        if case.op:
            self._sent, self._expected = space.reducing(self._dtype, case.op)
        else:
            self._sent = self._expected = space.moving(self._dtype)
        # A contribution to a reduction is already this rank's own.
        self._sender = 0 if case.op else self._rank
        self.prepare: Callable[[int], TimedCall] = getattr(self, case.collective)

    def broadcast(self, iteration: int) -> TimedCall:
        buffer = self._own(iteration)
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_broadcast, buffer, self._root)
        else:
            call = partial(dist.broadcast, buffer, self._root)
        return TimedCall(call, self._compare(buffer, iteration, self._root))

    def gather(self, iteration: int) -> TimedCall:
        own = self._own(iteration)
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_gather, own, self._root)
            return TimedCall(call, self._at_root(partial(self._compare_list, iteration)))
        if self._rank != self._root:
            return TimedCall(partial(dist.gather, own, None, self._root), _nothing_received)
        parts = self._space.blank(self._dtype, self._ranks, self._count)
        call = partial(dist.gather, own, list(parts), self._root)
        return TimedCall(call, self._compare(parts, iteration))

    def scatter(self, iteration: int) -> TimedCall:
        whole = self._own(iteration, self._ranks).view(self._ranks, self._count)
        parts = list(whole) if self._rank == self._root else None
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_scatter, parts, self._root)
            return TimedCall(call, partial(self._compare_part, iteration, self._root))
        part = self._space.blank(self._dtype, self._count)
        call = partial(dist.scatter, part, parts, self._root)
        return TimedCall(call, self._compare(part, iteration, self._root, self._rank))

    def all_gather(self, iteration: int) -> TimedCall:
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_all_gather, self._own(iteration))
            return TimedCall(call, partial(self._compare_list, iteration))
        parts = self._space.blank(self._dtype, self._ranks, self._count)
        if self._variant == IN_PLACE:
            own = self._sent.fill(parts[self._rank], iteration, self._rank)
        else:
            own = self._own(iteration)
        call = partial(gloo.all_gather_into(parts.view(-1)), own)
        return TimedCall(call, self._compare(parts, iteration))

    def all_reduce(self, iteration: int) -> TimedCall:
        buffer = self._own(iteration)
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_all_reduce, buffer, self._op)
        else:
            call = partial(dist.all_reduce, buffer, self._op)
        return TimedCall(call, self._compare(buffer, iteration))

    def reduce(self, iteration: int) -> TimedCall:
        buffer = self._own(iteration)
        call = partial(dist.reduce, buffer, self._root, self._op)
        return TimedCall(call, self._at_root(self._compare(buffer, iteration)))

    def reduce_scatter(self, iteration: int) -> TimedCall:
        whole = self._own(iteration, self._ranks)
        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_reduce_scatter, whole, self._op)
            return TimedCall(call, partial(self._compare_part, iteration, 0))
        if self._variant == IN_PLACE:
            part = whole.view(self._ranks, self._count)[self._rank]
        else:
            part = self._space.blank(self._dtype, self._count)
        call = partial(gloo.reduce_scatter_into(part), whole, self._op)
        return TimedCall(call, self._compare(part, iteration, slot=self._rank))

    def all_to_all(self, iteration: int) -> TimedCall:
        whole = self._own(iteration, self._ranks)
        if self._variant == CHECKED:
            sent = list(whole.view(self._ranks, self._count))
            call = self._checked(commcheck.safe_all_to_all, sent)
            return TimedCall(call, lambda got: self._compare_part(iteration, 0, torch.stack(got)))
        parts = self._space.blank(self._dtype, self._ranks, self._count)
        call = partial(dist.all_to_all_single, parts.view(-1), whole)
        return TimedCall(call, self._compare(parts, iteration, slot=self._rank))

    def sendrecv(self, iteration: int) -> TimedCall:
        before, after = (self._rank - 1) % self._ranks, (self._rank + 1) % self._ranks
        received = self._space.blank(self._dtype, self._count)
        transfers = [
            dist.P2POp(dist.isend, self._own(iteration), after),
            dist.P2POp(dist.irecv, received, before),
        ]
        return TimedCall(partial(wait_for, transfers), self._compare(received, iteration, before))

    def barrier(self, iteration: int) -> TimedCall:
        if self._variant == CHECKED:
            return TimedCall(self._checked(commcheck.safe_barrier), _nothing_received)
        return TimedCall(self._space.group.barrier, _nothing_received)

    def string(self, iteration: int) -> TimedCall:
        codes = self._sent.fill(self._space.empty("uint8", self._count), iteration, self._root)
        letters = codes.bitwise_and_(0x3F).add_(ord("0")).cpu()
        text = host.HostTensor(letters).values().tobytes().decode()
        own = text if self._rank == self._root else None

        def count_wrong(received: object) -> int:
            if received == text:
                return 0
            if not isinstance(received, str):
                return max(len(text), 1)
            return sum(map(str.__ne__, received, text)) + abs(len(received) - len(text))

        if self._variant == CHECKED:
            call = self._checked(commcheck.safe_broadcast_str, own, self._root)
            return TimedCall(call, count_wrong)
        box = [own]
        call = partial(dist.broadcast_object_list, box, self._root)
        return TimedCall(call, lambda _: count_wrong(box[0]))

    def _own(self, iteration: int, parts: int = 1) -> torch.Tensor:
        buffer = self._space.empty(self._dtype, parts * self._count)
        return self._sent.fill(buffer, iteration, self._sender)

    def _checked(self, function: Callable[..., Any], *arguments: Any) -> Callable[[], Any]:
        return partial(function, *arguments, timeout=self._timeout)

    def _compare(
        self, buffer: torch.Tensor, iteration: int, sender: int = 0, slot: int = 0
    ) -> Callable[[Any], int]:
        return lambda _: self._expected.count_wrong(buffer, iteration, sender, slot * self._count)

    def _compare_list(self, iteration: int, parts: list[torch.Tensor]) -> int:
        return self._expected.count_wrong(torch.stack(parts), iteration)

    def _compare_part(self, iteration: int, sender: int, part: torch.Tensor) -> int:
        """With this rank's slot of what `sender` has."""
        return self._expected.count_wrong(part, iteration, sender, self._rank * self._count)

    def _at_root(self, count_wrong: Callable[[Any], int]) -> Callable[[Any], int]:
        return count_wrong if self._rank == self._root else _nothing_received


def wait_for(transfers: list[dist.P2POp]) -> None:
    for work in dist.batch_isend_irecv(transfers):
        work.wait()


def _nothing_received(_: object) -> int:
    return 0
