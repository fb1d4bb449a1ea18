"""CUDA tensors and CuPy arrays, and their checksums. Importing this touches no GPU."""

from commcheck._buffers.cuda import torch_arrays
from commcheck._buffers.cuda.digests import MIN_CHUNK_SIZE, checksum, launch_digests
from commcheck._buffers.cuda.pending import GpuStuckError, PendingDigests, wait_for_gpu
from commcheck._buffers.cuda.self_test import trusted_kernel
from commcheck._buffers.cuda.views import (
    CudaArray,
    CudaBuffer,
    Gpu,
    cuda_buffer,
    gpu_of,
    refuse_capture,
)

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
    "refuse_capture",
    "torch_arrays",
    "trusted_kernel",
    "wait_for_gpu",
]
