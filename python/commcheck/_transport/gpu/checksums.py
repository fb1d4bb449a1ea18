"""Digests of payloads in device memory, taken a stretch at a time."""

from collections import deque
from collections.abc import Mapping

from commcheck._buffers.cuda import DeviceBytes, PendingDigests, launch_digests
from commcheck._native import crc32c
from commcheck._transport.gpu.lane import Lane
from commcheck._transport.plan import Digests, Plan

# Enough to keep the GPU busy. Each one holds a workspace, or on the host path pinned memory.
_MOST_PENDING = 2
_USUAL_WIDTH = 64 << 20


class Checksums:
    """Runs in a job. Every stretch starts at a multiple of `unit`, a power of two."""

    def __init__(
        self, lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes], unit: int, behind: str
    ) -> None:
        self._lane, self._views, self._unit = lane, views, unit
        self._behind = behind  # what a checksum that does not end is waiting for
        self._chunk_bytes = {sender: plan.chunk_bytes(view.size) for sender, view in views.items()}
        self._pending: deque[list[tuple[int, dict[int, DeviceBytes], PendingDigests]]] = deque()
        self._digests: Digests = {sender: [] for sender in views}

    def add(self, start: int, stop: int) -> None:
        """Queues the next stretch on the stream."""
        by_grain: dict[int, dict[int, DeviceBytes]] = {}
        for sender, view in self._views.items():
            if start < view.size:
                grain = min(self._unit, self._chunk_bytes[sender])
                by_grain.setdefault(grain, {})[sender] = view.part(start, stop)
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
            self._lane.wait(pending.done, self._behind)
            for (sender, part), found in zip(parts.items(), pending.wait(), strict=True):
                self._append(sender, start, part.size, found)

    def _append(self, sender: int, start: int, size: int, found: list[int]) -> None:
        row, chunk, unit = self._digests[sender], self._chunk_bytes[sender], self._unit
        if chunk <= unit:
            row += found
            return
        for at, digest in zip(range(0, size, unit), found, strict=True):
            if (start + at) % chunk:
                row[-1] = crc32c.combine(row[-1], digest, min(unit, size - at))
            else:
                row.append(digest)


def digests_of(lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes]) -> Digests:
    """In a job: the digests of payloads that are not in motion."""
    checksums = Checksums(lane, plan, views, _USUAL_WIDTH, "a checksum")
    for start in range(0, max((view.size for view in views.values()), default=0), _USUAL_WIDTH):
        checksums.add(start, start + _USUAL_WIDTH)
    return checksums.finish()
