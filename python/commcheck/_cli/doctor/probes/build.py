"""What torch was built for, and the NCCL and CUDA driver that it really loads."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from .loaded import loaded_libraries


def run(emit: Callable[..., None]) -> None:
    has_nccl = dist.is_available() and dist.is_nccl_available()
    emit(torch=str(torch.__version__), cuda=torch.version.cuda, has_nccl=has_nccl)
    if has_nccl:
        emit(step="asking NCCL for its version")
        emit(nccl=_nccl_version())
    emit(step="asking the CUDA driver for its version")
    module = Path("/proc/driver/nvidia/version")
    if module.exists() and (match := re.search(r"\d+\.\d+(\.\d+)?", module.read_text())):
        emit(driver=match[0])
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) == 0:
        emit(driver_cuda=f"{version.value // 1000}.{version.value % 1000 // 10}")


def _nccl_version() -> str:
    """torch reports the NCCL that it was compiled against, so ask the library if there is one."""
    for path in loaded_libraries("libnccl.so"):
        code = ctypes.c_int()
        if ctypes.CDLL(path).ncclGetVersion(ctypes.byref(code)) == 0:
            return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return ".".join(map(str, torch.cuda.nccl.version()))
