"""Checksums of CUDA torch tensors and CuPy arrays. Importing this touches no GPU."""

from commcheck._buffers.cuda.digests import MIN_CHUNK_SIZE, checksum, launch_digests
from commcheck._buffers.cuda.pending import GpuStuckError, PendingDigests, wait_for_gpu
from commcheck._buffers.cuda.views import DeviceBytes, Gpu, device_bytes, gpu_of

__all__ = [
    "MIN_CHUNK_SIZE",
    "DeviceBytes",
    "Gpu",
    "GpuStuckError",
    "PendingDigests",
    "checksum",
    "device_bytes",
    "gpu_of",
    "launch_digests",
    "wait_for_gpu",
]
