"""Digests of CUDA buffers, taken a span at a time."""

from collections import deque
from collections.abc import Mapping

from commcheck._buffers.cuda import CudaBuffer, PendingDigests, launch_digests
from commcheck._native import crc32c
from commcheck._transport.gpu.worker import GpuWorker
from commcheck._transport.interface import Digests
from commcheck._transport.plan import Move, Plan

# Enough to keep the GPU busy. Each one holds a workspace, or on the host path pinned memory.
_MOST_PENDING = 2
_USUAL_SPAN = 64 << 20


class SpanChecksums:
    """Runs on the worker. Every span starts at a multiple of `unit`, a power of two."""

    def __init__(
        self,
        worker: GpuWorker,
        plan: Plan,
        buffers: Mapping[Move, CudaBuffer],
        unit: int,
        behind: str,
    ) -> None:
        self._worker, self._buffers, self._unit = worker, buffers, unit
        self._behind = behind  # what a checksum that does not end is waiting for
        self._chunk_sizes = {move: plan.chunk_size(move) for move in buffers}
        self._pending: deque[list[tuple[int, dict[Move, CudaBuffer], PendingDigests]]] = deque()
        self._digests: Digests = {move: [] for move in buffers}

    def add(self, start: int, stop: int) -> None:
        """Queues the next span on the stream."""
        by_grain: dict[int, dict[Move, CudaBuffer]] = {}
        for move, buffer in self._buffers.items():
            if start < buffer.size:
                grain = min(self._unit, self._chunk_sizes[move])
                by_grain.setdefault(grain, {})[move] = buffer.part(start, stop)
        self._pending.append(
            [
                (start, parts, launch_digests(list(parts.values()), grain))
                for grain, parts in by_grain.items()
            ]
        )
        if len(self._pending) > _MOST_PENDING:
            self._collect()

    def finish(self) -> Digests:
        while self._pending:
            self._collect()
        return self._digests

    def _collect(self) -> None:
        for start, parts, pending in self._pending.popleft():
            self._worker.wait(pending.done, self._behind)
            for (move, part), found in zip(parts.items(), pending.wait(), strict=True):
                self._append(move, start, part.size, found)

    def _append(self, move: Move, start: int, size: int, found: list[int]) -> None:
        row, chunk, unit = self._digests[move], self._chunk_sizes[move], self._unit
        if chunk <= unit:
            row += found
            return
        for at, digest in zip(range(0, size, unit), found, strict=True):
            if (start + at) % chunk:
                row[-1] = crc32c.combine(row[-1], digest, min(unit, size - at))
            else:
                row.append(digest)


def cuda_digests(worker: GpuWorker, plan: Plan, buffers: Mapping[Move, CudaBuffer]) -> Digests:
    """On the worker: the digests of buffers that are not in motion."""
    checksums = SpanChecksums(worker, plan, buffers, _USUAL_SPAN, "a checksum")
    for start in range(0, max((move.size for move in buffers), default=0), _USUAL_SPAN):
        checksums.add(start, start + _USUAL_SPAN)
    return checksums.finish()
