"""CUDA tensors and CuPy arrays, and their checksums. Importing this touches no GPU."""

from commcheck._buffers.cuda.digests import MIN_CHUNK_SIZE, checksum, launch_digests
from commcheck._buffers.cuda.pending import GpuStuckError, PendingDigests, wait_for_gpu
from commcheck._buffers.cuda.views import CudaArray, CudaBuffer, Gpu, cuda_buffer, gpu_of

__all__ = [
    "MIN_CHUNK_SIZE",
    "CudaArray",
    "CudaBuffer",
    "Gpu",
    "GpuStuckError",
    "PendingDigests",
    "checksum",
    "cuda_buffer",
    "gpu_of",
    "launch_digests",
    "wait_for_gpu",
]
