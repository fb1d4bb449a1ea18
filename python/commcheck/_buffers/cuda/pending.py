"""Waiting for the GPU by polling, so that a deadline and Ctrl-C hold when a kernel hangs."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol

from commcheck._base import Deadline, clock

_SPIN_SECONDS = 2e-3
_LONGEST_NAP = 2e-3


class GpuStuckError(TimeoutError):
    """The deadline passed while Python was waiting for the GPU."""


def wait_for_gpu(done: Callable[[], bool], device: int, deadline: Deadline | None) -> None:
    """Spins at first, since a sleep takes longer than a short kernel."""
    start = clock.now()
    while not done():
        waited = clock.now() - start
        if deadline is not None and deadline.expired:
            raise GpuStuckError(
                f"GPU {device} did not finish its queued work within {waited:.1f} s. The GPU is "
                "stuck, not Python: a kernel or an NCCL call on the stream has not ended"
            )
        if waited > _SPIN_SECONDS:
            time.sleep(min(waited / 32, _LONGEST_NAP))


class DigestLaunch(Protocol):
    """Checksums that have been queued, by the kernel or through the host."""

    def done(self) -> bool: ...

    def digests(self) -> list[list[int]]: ...


class PendingDigests(NamedTuple):
    """Checksums that the device is working on. It is safe to drop this before they are done."""

    launch: DigestLaunch
    device: int
    buffers: object  # Keeps their memory alive.

    def done(self) -> bool:
        return self.launch.done()

    def wait(self, deadline: Deadline | None = None) -> list[list[int]]:
        """For each buffer, the CRC32C of each of its chunks. An empty buffer has no chunks."""
        wait_for_gpu(self.launch.done, self.device, deadline)
        return self.launch.digests()
