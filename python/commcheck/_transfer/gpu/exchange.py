"""Moves payloads by a GPU backend's collectives, a stretch of every payload at a time.

A collective takes every rank and equal lengths. So a payload that ends early, or is not in device
memory, goes through a spare row. Only the three plain collectives are used: on NCCL, send and
receive would build a communicator for each pair of ranks.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from commcheck._transfer.gpu.lane import Lane
from commcheck._transfer.plan import Pattern, Plan

COLLECTIVE_HINT = "On NCCL, a stray plain collective or an aborted communicator looks the same."


class Stretch(NamedTuple):
    """The bytes [start:stop] of every payload."""

    start: int
    stop: int
    rows: dict[int, torch.Tensor]  # by sender, those that arrived in a spare row, with padding


class Exchange:
    """`direct` has, by sender, the payloads that are flat tensors of bytes on the device.

    Creating it allocates. `width` is the length of a stretch, and must be the same on all ranks.
    """

    def __init__(
        self,
        lane: Lane,
        plan: Plan,
        me: int,
        width: int,
        longest: int,
        direct: Mapping[int, torch.Tensor],
    ) -> None:
        self.name = f"an NCCL {plan.pattern.name.lower()}"
        self._lane, self._plan, self._me, self._width, self._direct = lane, plan, me, width, direct
        self._sizes = {sender: flat.numel() for sender, flat in direct.items()}
        self._senders = plan.senders() if plan.receives(me) else [me]
        # A gather hands a rank its own bytes too, and must not write them over the source.
        self._echoed = plan.pattern is not Pattern.BROADCAST and plan.receives(me)
        shape = 1 + (longest > width), min(width, longest)
        device = torch.device("cuda", lane.gpu.device)
        self._spares = {
            sender: torch.empty(shape, dtype=torch.uint8, device=device)
            for sender in self._lacking(longest)
        }

    def run(
        self, backend: Any, longest: int, load: Callable[[int, torch.Tensor], None]
    ) -> Iterator[Stretch]:
        """Yields each stretch once the current stream is ordered after its arrival.

        The next stretch is in flight by then, so work that the consumer queues overlaps with it.
        `load(start, row)` puts this rank's own bytes into a spare row, as far as it has any.
        """
        behind: list[tuple[Any, Stretch]] = []
        for start in range(0, longest, self._width):
            behind.append(self._launch(backend, start, min(start + self._width, longest), load))
            if len(behind) > 1:
                yield _arrive(*behind.pop(0))
        if behind:
            yield _arrive(*behind.pop())

    def _lacking(self, stop: int) -> list[int]:
        """The senders that need a spare row for a stretch that ends here."""
        sizes, echoed = self._sizes, self._me if self._echoed else None
        return [s for s in self._senders if s == echoed or sizes.get(s, 0) < stop]

    def _launch(
        self, backend: Any, start: int, stop: int, load: Callable[[int, torch.Tensor], None]
    ) -> tuple[Any, Stretch]:
        me = self._me
        # The row's last use, two stretches ago, was queued before this: the backend waits for it.
        turn = start // self._width % 2
        rows = {s: self._spares[s][turn, : stop - start] for s in self._lacking(stop)}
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
