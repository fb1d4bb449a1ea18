"""Transports for buffers that the group's backend cannot read. They go through a copy that it can.

Digests are taken of the buffers themselves, so they cover the copies at both ends.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from commcheck._buffers import Bytes, HostBuffer, host_digests
from commcheck._buffers.cuda import torch_arrays
from commcheck._transport.gpu.checksums import cuda_digests
from commcheck._transport.gpu.pipeline import NCCL_HINT, Pipeline, even_spans
from commcheck._transport.gpu.worker import GpuWorker
from commcheck._transport.interface import Digests, Hop, Transport
from commcheck._transport.plan import Move, Plan
from commcheck._transport.routing import HostTransport

# What one collective carries, of all moves together. A rank's GPU holds up to four times this.
_STAGED_BYTES = 16 << 20
_ALIGNMENT = 512


class StagedOnHost(Transport):
    """CUDA buffers on Gloo, whose send and receive take only host memory."""

    def __init__(self, worker: GpuWorker, plan: Plan, hops: Sequence[Hop]) -> None:
        super().__init__(worker.call, plan, hops)
        self._worker = worker
        self._copies = {hop.move: np.empty(hop.move.size, np.uint8) for hop in hops}
        self._incoming = {hop.move: hop.buffer for hop in hops if hop.origin is not None}
        outgoing = {hop.move: hop.buffer for hop in hops if hop.origin is None}
        self._digests = cuda_digests(worker, plan, outgoing)
        for move, buffer in outgoing.items():
            worker.gpu.library.copy_to_host(buffer.flat(), self._copies[move])
        worker.drain("a copy")

    def run(self) -> Digests:
        hops = [hop._replace(buffer=HostBuffer(self._copies[hop.move])) for hop in self.hops]
        HostTransport(self.call, self.plan, hops).run()
        return self._digests | (self._worker.run(self._upload) if self._incoming else {})

    def _upload(self) -> Digests:
        for move, buffer in self._incoming.items():
            self._worker.gpu.library.copy_from_host(buffer.flat(), self._copies[move])
            buffer.write_back()
        return cuda_digests(self._worker, self.plan, self._incoming)


class StagedOnGpu(Transport):
    """Host buffers between hosts on a group that has only NCCL. It needs no CUDA module."""

    hint = NCCL_HINT

    def __init__(self, worker: GpuWorker, plan: Plan, hops: Sequence[Hop]) -> None:
        super().__init__(worker.call, plan, hops)
        self._worker = worker
        self._buffers: dict[Move, HostBuffer] = {hop.move: hop.buffer for hop in hops}
        length = max(1, _STAGED_BYTES // plan.width // _ALIGNMENT) * _ALIGNMENT
        self._pipeline = Pipeline(worker, plan, partial(even_spans, length=length), {})

    def run(self) -> Digests:
        return self._worker.run(self._move)

    def _move(self) -> Digests:
        for start, _, rows in self._pipeline.run(self._load):
            self._worker.drain(self._pipeline.name)  # A copy would wait too, but not say what for.
            for move, row in rows.items():
                for on_gpu, on_host in self._pairs(move, start, row):
                    torch_arrays.copy_to_host(on_gpu, on_host)
        return {m: host_digests(b.parts, self.plan.chunk_size(m)) for m, b in self._buffers.items()}

    def _load(self, move: Move, start: int, row: torch.Tensor) -> None:
        for on_gpu, on_host in self._pairs(move, start, row):
            torch_arrays.copy_from_host(on_gpu, on_host)

    def _pairs(
        self, move: Move, start: int, row: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, Bytes]]:
        """Each piece of `row`, with the piece of the buffer that it stands for."""
        at = 0
        for part in filter(len, self._buffers[move].part(start, start + len(row)).parts):
            yield row[at : (at := at + len(part))], part
