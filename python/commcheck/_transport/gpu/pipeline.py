"""Carries out a plan by a GPU backend's collective, a span of every move at a time.

A collective takes every rank and equal lengths. So a move that ends early, is missing or is not in
device memory goes through a spare row. Send and receive are not used: on NCCL they would build a
communicator for each pair of ranks.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch

from commcheck import _torch
from commcheck._transport.gpu.worker import GpuWorker
from commcheck._transport.plan import Move, Plan

NCCL_HINT = "On NCCL, a stray plain collective or an aborted communicator looks the same."

# One tensor of the collective: its sender, and its receiver if the plan is sliced.
_Slot: TypeAlias = tuple[int, int | None]
# Cuts a size into spans, alike on all ranks. None is longer than the one two before it.
Cut: TypeAlias = Callable[[int], Iterable[range]]
# Fills a row with the bytes of one of this rank's own moves, from an offset on.
Load: TypeAlias = Callable[[Move, int, torch.Tensor], None]


class Span(NamedTuple):
    """The bytes [start:stop] of every move."""

    start: int
    stop: int
    rows: dict[Move, torch.Tensor]  # those that arrived in a spare row, without the padding


def even_spans(size: int, length: int) -> Iterator[range]:
    """Lazy, since the size may be one that another rank is about to fail to allocate."""
    return (range(start, min(start + length, size)) for start in range(0, size, length))


class Pipeline:
    """Runs on the worker. `direct` has the moves that are flat tensors of bytes on the device."""

    def __init__(
        self, worker: GpuWorker, plan: Plan, cut: Cut, direct: Mapping[Move, torch.Tensor]
    ) -> None:
        self.name = f"an NCCL {plan.collective}"
        self._worker, self._plan, self._cut, self._direct = worker, plan, cut, direct
        me = self._me = worker.call.comm.group_rank
        self._inputs, self._outputs = _slots(plan, me, worker.call.comm.size)
        self._moves: dict[_Slot, Move] = {
            (move.sender, move.receivers[0] if plan.sliced else None): move for move in plan.moves
        }
        # Two spans are under way at a time, so they use the two parts of a spare in turn.
        lengths = map(len, cut(plan.longest))
        even, odd = next(lengths, 0), next(lengths, 0)
        self._offsets = 0, even
        self._spares = {slot: self._allocate(even + odd) for slot in self._lacking(plan.longest)}
        if plan.collective == "all_gather":
            # torch allocates these at the launch, when a lack of memory would strand the others.
            # Dropped at once, they wait for it in its cache.
            _ = self._allocate(plan.width * even), self._allocate(plan.width * odd)

    def run(self, load: Load) -> Iterator[Span]:
        """Yields each span once the current stream is ordered after its arrival.

        The next span is in flight by then, so work that the consumer queues overlaps with it.
        """
        backend = _torch.backend(self._worker.call.comm.live_group(), "cuda")
        in_flight: list[tuple[Any, Span]] = []
        for span, offset in zip(self._cut(self._plan.longest), itertools.cycle(self._offsets)):
            in_flight.append(self._launch(backend, span, offset, load))
            if len(in_flight) > 1:
                yield _arrive(*in_flight.pop(0))
        if in_flight:
            yield _arrive(*in_flight.pop())

    def _allocate(self, size: int) -> torch.Tensor:
        device = torch.device("cuda", self._worker.gpu.device)
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _windows(self, stop: int) -> dict[_Slot, torch.Tensor]:
        """The direct tensors that reach this far."""
        moves, direct = self._moves.items(), self._direct
        return {slot: direct[move] for slot, move in moves if move in direct and move.size >= stop}

    def _lacking(self, stop: int) -> set[_Slot]:
        """The slots that need a spare row for a span that ends here."""
        # A rank is handed its own bytes too, which must not be written over the source.
        echoes = {slot for slot in self._outputs if slot[0] == self._me}
        return {*self._inputs, *self._outputs} - self._windows(stop).keys() | echoes

    def _launch(self, backend: Any, span: range, offset: int, load: Load) -> tuple[Any, Span]:
        start, stop = span.start, span.stop
        windows = {slot: flat[start:stop] for slot, flat in self._windows(stop).items()}
        # The row's last use, two spans ago, was queued before this: the backend waits for it.
        rows = {s: self._spares[s][offset : offset + len(span)] for s in self._lacking(stop)}
        arrivals = {}
        for slot, move in self._moves.items():
            if slot not in windows and start < move.size:
                row = rows[slot][: move.size - start]
                if move.sender == self._me:
                    load(move, start, row)
                else:
                    arrivals[move] = row
        inputs = list(map((rows | windows).__getitem__, self._inputs))
        outputs = list(map((windows | rows).__getitem__, self._outputs))
        self._worker.before_collective()
        return _collective(backend, self._plan, inputs, outputs), Span(start, stop, arrivals)


def _slots(plan: Plan, me: int, size: int) -> tuple[list[_Slot], list[_Slot]]:
    """The collective's inputs and outputs on this rank."""
    root, everyone = plan.root, range(size)
    if plan.collective == "broadcast":
        assert root is not None
        return ([(me, None)], []) if me == root else ([], [(root, None)])
    if not plan.sliced:
        return [(me, None)], [(sender, None) for sender in everyone if root in (None, me)]
    senders = everyone if root is None else [root]
    return [(me, receiver) for receiver in everyone if me in senders], [(s, me) for s in senders]


def _collective(
    backend: Any, plan: Plan, inputs: list[torch.Tensor], outputs: list[torch.Tensor]
) -> Any:
    def configured(name: str) -> Any:
        return _torch.asynchronous_options(name, plan.root)

    match plan.collective:
        case "broadcast":
            return backend.broadcast(inputs or outputs, configured("Broadcast"))
        case "gather":
            options = configured("Gather")
            return backend.gather([outputs] if outputs else [], inputs, options)
        case "all_gather":
            options = configured("Allgather")
            return backend.allgather([outputs], inputs, options)
        case "scatter":
            options = configured("Scatter")
            return backend.scatter(outputs, [inputs] if inputs else [], options)
        case "all_to_all":
            return backend.alltoall(outputs, inputs, configured("AllToAll"))


def _arrive(work: Any, span: Span) -> Span:
    work.wait()  # Only orders the stream. With a time-out it would abort the communicator.
    return span
