"""Moves payloads by a GPU backend's collectives, a stretch of every payload at a time.

A collective takes every rank and equal lengths. So a payload that ends early, or is not in device
memory, goes through a spare row. Only the three plain collectives are used: on NCCL, send and
receive would build a communicator for each pair of ranks.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from commcheck._transport.gpu.lane import Lane
from commcheck._transport.plan import Pattern, Plan

COLLECTIVE_HINT = "On NCCL, a stray plain collective or an aborted communicator looks the same."


class Stretch(NamedTuple):
    """The bytes [start:stop] of every payload."""

    start: int
    stop: int
    rows: dict[int, torch.Tensor]  # by sender, those that arrived in a spare row, with padding


# Cuts a payload of the given size into stretches. None is longer than the one two before it.
Cut: TypeAlias = Callable[[int], Iterable[range]]


def spans_of(size: int, width: int) -> Iterator[range]:
    """Lazy, since the size may be one that another rank is about to fail to allocate."""
    return (range(start, min(start + width, size)) for start in range(0, size, width))


class Exchange:
    """`direct` has, by sender, the payloads that are flat tensors of bytes on the device.

    Creating it allocates for payloads up to `longest`. `cut` must be the same on all ranks.
    """

    def __init__(
        self,
        lane: Lane,
        plan: Plan,
        me: int,
        cut: Cut,
        longest: int,
        direct: Mapping[int, torch.Tensor],
    ) -> None:
        self.name = f"an NCCL {plan.pattern.name.lower()}"
        self._lane, self._plan, self._me, self._cut, self._direct = lane, plan, me, cut, direct
        self._sizes = {sender: flat.numel() for sender, flat in direct.items()}
        self._senders = plan.senders() if plan.receives(me) else [me]
        # A gather hands a rank its own bytes too, and must not write them over the source.
        self._echoed = plan.pattern is not Pattern.BROADCAST and plan.receives(me)
        # Two stretches are under way at a time, so they use the two parts of a spare in turn.
        lengths = map(len, cut(longest))
        even, odd = next(lengths, 0), next(lengths, 0)
        self._offsets = 0, even
        self._spares = {sender: self._allocate(even + odd) for sender in self._lacking(longest)}
        if plan.pattern is Pattern.ALL_GATHER:
            # torch allocates these at the launch, when a lack of memory would strand the others.
            # Dropped at once, they wait for it in its cache.
            _ = self._allocate(plan.size * even), self._allocate(plan.size * odd)

    def run(
        self, backend: Any, longest: int, load: Callable[[int, torch.Tensor], None]
    ) -> Iterator[Stretch]:
        """Yields each stretch once the current stream is ordered after its arrival.

        The next stretch is in flight by then, so work that the consumer queues overlaps with it.
        `load(start, row)` puts this rank's own bytes into a spare row, as far as it has any.
        """
        behind: list[tuple[Any, Stretch]] = []
        for span, offset in zip(self._cut(longest), itertools.cycle(self._offsets)):
            behind.append(self._launch(backend, span, offset, load))
            if len(behind) > 1:
                yield _arrive(*behind.pop(0))
        if behind:
            yield _arrive(*behind.pop())

    def _allocate(self, size: int) -> torch.Tensor:
        device = torch.device("cuda", self._lane.gpu.device)
        return torch.empty(size, dtype=torch.uint8, device=device)

    def _lacking(self, stop: int) -> list[int]:
        """The senders that need a spare row for a stretch that ends here."""
        sizes, echoed = self._sizes, self._me if self._echoed else None
        return [s for s in self._senders if s == echoed or sizes.get(s, 0) < stop]

    def _launch(
        self, backend: Any, span: range, offset: int, load: Callable[[int, torch.Tensor], None]
    ) -> tuple[Any, Stretch]:
        me, start, stop = self._me, span.start, span.stop
        # The row's last use, two stretches ago, was queued before this: the backend waits for it.
        rows = {s: self._spares[s][offset : offset + len(span)] for s in self._lacking(stop)}
        windows = {
            s: flat[start:stop] for s, flat in self._direct.items() if self._sizes[s] >= stop
        }
        if me in rows and me not in windows:
            load(start, rows[me])
        self._lane.before_collective()
        work = _collective(backend, self._plan, me, (rows | windows).get(me), windows | rows)
        rows.pop(me, None)
        return work, Stretch(start, stop, rows)


def _collective(
    backend: Any, plan: Plan, me: int, own: torch.Tensor | None, slots: Mapping[int, torch.Tensor]
) -> Any:
    ordered = [slots[sender] for sender in plan.senders()] if plan.receives(me) else []
    if plan.root is None:
        return backend.allgather([ordered], [own], _options(distributed_c10d.AllgatherOptions()))
    if plan.pattern is Pattern.BROADCAST:
        return backend.broadcast(ordered, _options(dist.BroadcastOptions(), plan.root))
    options = _options(dist.GatherOptions(), plan.root)
    return backend.gather([ordered] if ordered else [], [own], options)


def _options(options: Any, root: int | None = None) -> Any:
    options.asyncOp = True  # on the backend's own stream, after what the current one holds
    if root is not None:
        options.rootRank = root
    return options


def _arrive(work: Any, stretch: Stretch) -> Stretch:
    work.wait()  # Only orders the stream. With a time-out it would abort the communicator.
    return stretch
