"""Stand-ins for GPUs, NCCL and CuPy, so that commcheck's own GPU code runs unchanged on a CPU.

Device memory is CPU memory, and NCCL's collectives are Gloo's. They change a rank for good.
"""

import sys

from . import cupy, kernel, nccl, streams, tensors


def install(backend):
    streams.install()
    tensors.install()
    cupy.install()
    sys.modules["commcheck._native_cuda"] = kernel
    sys.modules["cupy"] = cupy
    if backend != "gloo":
        nccl.install(with_cpu_backend="gloo" in backend)
