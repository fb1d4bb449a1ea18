"""Imports modules in order. Notes the libraries that each one loads, and who starts CUDA."""

import ctypes
import importlib
import os
import sys
from collections.abc import Callable

from .loaded import loaded_libraries

_WATCHED = ("libprotobuf", "libgomp", "libiomp", "libomp", "libnccl", "libssl", "libcrypto")


def run(emit: Callable[..., None], modules: list[str]) -> None:
    sys.path.insert(0, os.getcwd())  # as for a script in the working directory
    sys.argv[1:] = []
    libraries = dict.fromkeys(loaded_libraries(*_WATCHED), "the interpreter")
    cuda_started = False
    for count, name in enumerate(modules, start=1):
        emit(step=f"import {name}")
        importlib.import_module(name)
        for path in loaded_libraries(*_WATCHED):
            libraries.setdefault(path, f"import {name}")
        if not cuda_started and (cuda_started := _cuda_started()):
            emit(starts_cuda=name)
        emit(imported=count, libraries=libraries)
    emit(step="the interpreter's exit")


def _cuda_started() -> bool:
    torch_cuda = sys.modules.get("torch.cuda")
    if torch_cuda and torch_cuda.is_initialized():
        return True
    # Even torch.cuda.is_available() starts the driver, which counts devices only once started.
    count = ctypes.byref(ctypes.c_int())
    return any(
        ctypes.CDLL(path).cuDeviceGetCount(count) == 0 for path in loaded_libraries("libcuda.so")
    )
