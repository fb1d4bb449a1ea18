"""Reads CUDA events through the driver. Unlike torch, it leaves the GIL free should that block."""

import ctypes
from typing import Any

_NOT_READY = 600
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


def load() -> Any:
    return ctypes.CDLL("libcuda.so.1")


class EventReader:
    """Any failure is an OSError."""

    def __init__(self) -> None:
        """For the context that is current on this thread."""
        self._driver = load()
        self._context = ctypes.c_void_p()
        _check(self._driver.cuCtxGetCurrent(ctypes.pointer(self._context)))

    def enter_thread(self) -> None:
        # In the default mode, a query would invalidate a graph that another thread is capturing.
        mode = ctypes.c_int(_RELAXED)
        _check(self._driver.cuThreadExchangeStreamCaptureMode(ctypes.pointer(mode)))
        _check(self._driver.cuCtxSetCurrent(self._context))

    def has_happened(self, event: Any) -> bool:
        status = self._driver.cuEventQuery(ctypes.c_void_p(event.cuda_event))
        if status != _NOT_READY:
            _check(status)
        return not status

    def seconds_between(self, first: Any, second: Any) -> float:
        milliseconds = ctypes.c_float()
        handles = ctypes.c_void_p(first.cuda_event), ctypes.c_void_p(second.cuda_event)
        _check(self._driver.cuEventElapsedTime(ctypes.pointer(milliseconds), *handles))
        return milliseconds.value / 1000


def _check(status: int) -> None:
    if status:
        raise OSError(f"CUDA error {status}")
