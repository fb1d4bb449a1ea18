"""Puts the emulated module and CuPy in place of the real ones."""

import ctypes
import functools
import sys

from buffers.cuda_on_cpu.build import extension_module, load
from buffers.cuda_on_cpu.fake_cupy import make_cupy
from commcheck._buffers.cuda import self_test, views
from commcheck._guard.data import self_test as summary_test


class Emulator:
    def __init__(self, path):
        self.module, self.runtime = load(path), ctypes.CDLL(str(path))
        self.cupy = make_cupy(self.runtime)

    def __getitem__(self, name):
        return ctypes.c_ssize_t.in_dll(self.runtime, f"emulator_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_ssize_t.in_dll(self.runtime, f"emulator_{name}").value = value


@functools.cache
def _built():
    return Emulator(extension_module())


def emulate(monkeypatch):
    built = _built()
    monkeypatch.setitem(sys.modules, "cupy", built.cupy)
    monkeypatch.setitem(sys.modules, "commcheck._native_cuda", built.module)
    monkeypatch.delitem(sys.modules, "commcheck._buffers.cuda.cupy_arrays", raising=False)
    for name, empty in (("_tests", {}), ("_trusted", {}), ("_warned", set())):
        monkeypatch.setattr(self_test, name, empty)
    monkeypatch.setattr(summary_test, "_tests", {})
    views._library.cache_clear()
    built.cupy.cuda.Device(0).use()
    built.cupy.cuda.Stream(null=True).use()
    yield built
    built["hung_stream"] = built["capturing_stream"] = -1
    built["launch_error"] = built["skip_kernels"] = 0
    sys.modules.pop("commcheck._buffers.cuda.cupy_arrays", None)
    views._library.cache_clear()
