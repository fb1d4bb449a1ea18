"""CUDA arrays on a backend that reads device memory. The payload never leaves the device."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

import torch

from commcheck import _torch
from commcheck._buffers.cuda import MIN_CHUNK_SIZE, DeviceBytes
from commcheck._comm import Call
from commcheck._transport.gpu.checksums import Checksums
from commcheck._transport.gpu.exchange import COLLECTIVE_HINT, Exchange, spans_of
from commcheck._transport.gpu.lane import Lane
from commcheck._transport.plan import Digests, Plan

# The last stretch, of all senders together. Its checksum overlaps with nothing, so it is about as
# short as a collective can be at full speed.
_LAST_BYTES = 32 << 20
# The others are this many times as long, about as much as a GPU's memory outruns its best link.
# So the last hides half or more of the checksum before it.
_LONGER = 8
_MOST_BYTES = 256 << 20  # of all senders together; it bounds the spare memory


class OverNccl:
    hint = COLLECTIVE_HINT

    def __init__(
        self, call: Call, lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes], longest: int
    ) -> None:
        self._call, self._lane, self._plan = call, lane, plan
        self._views, self._longest = views, longest
        self._unit = _unit_for(len(plan.senders()))
        self._flats = {s: lane.gpu.library.as_tensor(view.flat()) for s, view in views.items()}
        with self._on_torch_stream():
            me, cut = call.comm.group_rank, partial(_cut, senders=len(plan.senders()))
            self._exchange = Exchange(lane, plan, me, cut, longest, self._flats)

    def move(self) -> Digests:
        return self._lane.run(self._move)

    def _move(self) -> Digests:
        comm, exchange = self._call.comm, self._exchange
        backend = _torch.backend(comm.live_group(), "cuda")
        checksums = Checksums(self._lane, self._plan, self._views, self._unit, exchange.name)
        with self._on_torch_stream():
            for start, stop, rows in exchange.run(backend, self._longest, self._load):
                for sender, row in rows.items():
                    if (rest := self._rest(sender, start)) is not None:
                        rest.copy_(row[: len(rest)])
                checksums.add(start, stop)
        for sender in self._views.keys() - {comm.group_rank}:
            self._views[sender].write_back()
        # A rank with no payload has no checksum to wait for.
        drained = self._lane.gpu.library.mark(self._lane.gpu.device)
        digests = checksums.finish()
        self._lane.wait(drained, exchange.name)
        return digests

    def _load(self, start: int, row: torch.Tensor) -> None:
        if (rest := self._rest(self._call.comm.group_rank, start)) is not None:
            row[: len(rest)].copy_(rest)

    def _rest(self, sender: int, start: int) -> torch.Tensor | None:
        flat = self._flats.get(sender)
        return flat[start:] if flat is not None and start < len(flat) else None

    def _on_torch_stream(self) -> AbstractContextManager[object]:
        """The backend follows torch's current stream, also when the array is CuPy's."""
        library, device, stream = self._lane.gpu
        return library.for_torch(device, stream)


def _unit_for(senders: int) -> int:
    """A power of two. Stretches start at multiples of it."""
    return max(MIN_CHUNK_SIZE, 1 << (_LAST_BYTES // senders).bit_length() >> 1)


def _cut(size: int, senders: int) -> Iterator[range]:
    unit = _unit_for(senders)
    units = max(1, min(_LONGER, _MOST_BYTES // senders // unit))
    # A short rest joins the last stretch, unless that would make it the longest.
    least = unit // 2 if units > 1 else 1
    last = max(0, size - least) // unit * unit
    yield from spans_of(last, units * unit)
    if size:
        yield range(last, size)
