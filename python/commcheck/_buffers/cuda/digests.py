"""CRC32C of device memory, by the kernel or else through the host."""

from collections.abc import Sequence
from typing import Any

from commcheck._base import Deadline
from commcheck._buffers.cuda.host_path import HostLaunch
from commcheck._buffers.cuda.pending import PendingDigests, wait_for_gpu
from commcheck._buffers.cuda.self_test import trusted_kernel
from commcheck._buffers.cuda.views import CudaBuffer, cuda_buffer, library_of, refuse_capture
from commcheck._native import crc32c

MIN_CHUNK_SIZE = 64 << 10
_ONE_CHUNK = 1 << 62
_HOST_PIECE = 64 << 20


def launch_digests(
    buffers: Sequence[CudaBuffer], chunk_size: int, deadline: Deadline | None = None
) -> PendingDigests:
    """Queues a checksum of every chunk of the buffers on their stream, and does not wait for it.

    The first use of a device waits for the self-test, until `deadline`. Like any
    CUDA call, a later one can block if it has to allocate or the stream's queue is full.
    """
    if chunk_size < MIN_CHUNK_SIZE or chunk_size & (chunk_size - 1):
        raise ValueError(f"chunk_size must be a power of two of at least 64 KiB, not {chunk_size}")
    streams = {(buffer.device, buffer.stream_handle) for buffer in buffers}
    if len(streams) != 1:
        raise ValueError("expected one or more buffers, all on the same device and stream")
    device, stream = streams.pop()
    kernel = trusted_kernel(buffers[0].library, device, deadline)
    if kernel is None:
        return PendingDigests(HostLaunch(buffers, chunk_size), device, tuple(buffers))
    ranges = [(buffer.address, buffer.size) for buffer in buffers]
    return PendingDigests(kernel(device, stream, ranges, chunk_size), device, tuple(buffers))


def checksum(array: Any, deadline: Deadline | None = None) -> int:
    """CRC32C of a CUDA array's values in row-major order, after the work queued on its stream."""
    # No view is built here: for a small array, that would be much of the time.
    library = library_of(array)
    device, stream = library.current_handle(array)
    refuse_capture(library, device, stream)
    packed = library.packed(array)
    if not (size := packed.nbytes):
        return 0
    if kernel := trusted_kernel(library, device, deadline):
        launch = kernel(device, stream, [(library.address(packed), size)], _ONE_CHUNK)
        wait_for_gpu(launch.done, device, deadline)
        return launch.digests()[0][0]
    return _checksum_on_host(cuda_buffer(packed), deadline)


def _checksum_on_host(view: CudaBuffer, deadline: Deadline | None) -> int:
    """Pinned memory is scarce, so a large array goes piece by piece."""
    crc = 0
    for start in range(0, view.size, _HOST_PIECE):
        piece = view.part(start, start + _HOST_PIECE)
        [[digest]] = launch_digests([piece], _HOST_PIECE).wait(deadline)
        crc = crc32c.combine(crc, digest, piece.size)
    return crc
