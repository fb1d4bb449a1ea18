"""CUDA arrays on a backend that reads device memory. The payload never leaves the device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import torch

from commcheck import _torch
from commcheck._agreement import Call
from commcheck._cuda import MIN_CHUNK_SIZE, DeviceBytes
from commcheck._transfer.gpu.checksums import Checksums
from commcheck._transfer.gpu.exchange import COLLECTIVE_HINT, Exchange
from commcheck._transfer.gpu.lane import Lane
from commcheck._transfer.plan import Digests, Plan

# Only the last stretch's checksum overlaps with nothing, but a collective is slow when it is small.
_STRETCHES = 4
# What one collective carries, of all senders together. The upper bound limits the spare memory.
_FEWEST_BYTES, _MOST_BYTES = 32 << 20, 256 << 20


class OverNccl:
    hint = COLLECTIVE_HINT

    def __init__(
        self, call: Call, lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes], longest: int
    ) -> None:
        self._call, self._lane, self._plan = call, lane, plan
        self._views, self._longest = views, longest
        self._width = _stretch_width(longest, len(plan.senders()))
        self._flats = {s: lane.gpu.library.as_tensor(view.flat()) for s, view in views.items()}
        with self._on_torch_stream():
            me = call.session.place
            self._exchange = Exchange(lane, plan, me, self._width, longest, self._flats)

    def move(self) -> Digests:
        return self._lane.run(self._move)

    def _move(self) -> Digests:
        session, exchange = self._call.session, self._exchange
        backend = _torch.backend(session.live_group(), "cuda")
        checksums = Checksums(self._lane, self._plan, self._views, self._width, exchange.name)
        with self._on_torch_stream():
            for start, stop, rows in exchange.run(backend, self._longest, self._load):
                for sender, row in rows.items():
                    if (rest := self._rest(sender, start)) is not None:
                        rest.copy_(row[: len(rest)])
                checksums.add(start, stop)
        for sender in self._views.keys() - {session.place}:
            self._views[sender].write_back()
        # A rank with no payload has no checksum to wait for.
        drained = self._lane.gpu.library.mark(self._lane.gpu.device)
        digests = checksums.finish()
        self._lane.wait(drained, exchange.name)
        return digests

    def _load(self, start: int, row: torch.Tensor) -> None:
        if (rest := self._rest(self._call.session.place, start)) is not None:
            row[: len(rest)].copy_(rest)

    def _rest(self, sender: int, start: int) -> torch.Tensor | None:
        flat = self._flats.get(sender)
        return flat[start:] if flat is not None and start < len(flat) else None

    def _on_torch_stream(self) -> AbstractContextManager[object]:
        """The backend follows torch's current stream, also when the array is CuPy's."""
        library, device, stream = self._lane.gpu
        return library.for_torch(device, stream)


def _stretch_width(longest: int, senders: int) -> int:
    share = min(max(longest // _STRETCHES, _FEWEST_BYTES // senders), _MOST_BYTES // senders)
    return max(MIN_CHUNK_SIZE, 1 << share.bit_length() >> 1)
