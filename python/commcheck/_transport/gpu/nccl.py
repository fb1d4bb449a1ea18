"""CUDA buffers on a backend that reads device memory. The payload never leaves the device."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch

from commcheck._buffers.cuda import MIN_CHUNK_SIZE
from commcheck._transport.gpu.checksums import SpanChecksums
from commcheck._transport.gpu.pipeline import NCCL_HINT, Pipeline, even_spans
from commcheck._transport.gpu.worker import GpuWorker
from commcheck._transport.interface import Digests, Hop, Transport
from commcheck._transport.plan import Move, Plan

# The last span, of all moves together. Its checksum overlaps with nothing, so it is about as short
# as a collective can be at full speed.
_LAST_BYTES = 32 << 20
# The others are this many times as long, about as much as a GPU's memory outruns its best link.
# So the last hides half or more of the checksum before it.
_LONGER = 8
_MOST_BYTES = 256 << 20  # of all moves together; it bounds the spare memory


class NcclTransport(Transport):
    hint = NCCL_HINT

    def __init__(self, worker: GpuWorker, plan: Plan, hops: Sequence[Hop]) -> None:
        super().__init__(worker.call, plan, hops)
        self._worker = worker
        self._flats = {hop.move: worker.gpu.library.as_tensor(hop.buffer.flat()) for hop in hops}
        with self._on_torch_stream():
            self._pipeline = Pipeline(worker, plan, partial(_cut, width=plan.width), self._flats)

    def run(self) -> Digests:
        return self._worker.run(self._move)

    def _move(self) -> Digests:
        worker, name = self._worker, self._pipeline.name
        buffers = {hop.move: hop.buffer for hop in self.hops}
        checksums = SpanChecksums(worker, self.plan, buffers, _unit_for(self.plan.width), name)
        with self._on_torch_stream():
            for start, stop, rows in self._pipeline.run(self._load):
                for move, row in rows.items():
                    self._flats[move][start:stop].copy_(row)
                checksums.add(start, stop)
        for hop in self.hops:
            if hop.origin is not None:
                hop.buffer.write_back()
        # A rank with no move has no checksum to wait for.
        drained = worker.gpu.library.mark(worker.gpu.device)
        digests = checksums.finish()
        worker.wait(drained, name)
        return digests

    def _load(self, move: Move, start: int, row: torch.Tensor) -> None:
        row.copy_(self._flats[move][start : start + len(row)])

    def _on_torch_stream(self) -> AbstractContextManager[object]:
        """The backend follows torch's current stream, also when the array is CuPy's."""
        library, device, stream = self._worker.gpu
        return library.for_torch(device, stream)


def _unit_for(width: int) -> int:
    """A power of two. Spans start at multiples of it."""
    return max(MIN_CHUNK_SIZE, 1 << (_LAST_BYTES // width).bit_length() >> 1)


def _cut(size: int, width: int) -> Iterator[range]:
    unit = _unit_for(width)
    units = max(1, min(_LONGER, _MOST_BYTES // width // unit))
    # A short rest joins the last span, unless that would make it the longest.
    least = unit // 2 if units > 1 else 1
    last = max(0, size - least) // unit * unit
    yield from even_spans(last, units * unit)
    if size:
        yield range(last, size)
