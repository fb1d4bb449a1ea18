"""The ArrayLibrary of CuPy. Imported at the first CuPy array."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import cupy
import numpy as np

from commcheck._buffers.host_buffer import Bytes

_NOT_READY = 600  # cudaErrorNotReady
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2  # CUDA's handles of its two kinds of default stream

# CuPy reuses pinned memory as soon as it is dropped, even if a copy into it is still queued.
_downloads: list[tuple[Callable[[], bool], Bytes]] = []
_downloads_lock = threading.Lock()


def current_stream(array: Any) -> tuple[int, Any]:
    device = array.device.id
    return device, cupy.cuda.get_current_stream(device)


def current_handle(array: Any) -> tuple[int, int]:
    device, stream = current_stream(array)
    return device, handle(stream)


def handle(stream: Any) -> int:
    return int(stream.ptr)


def is_capturing(device: int) -> bool:
    with _on_device(device):
        return bool(cupy.cuda.get_current_stream().is_capturing())


@contextmanager
def _on_device(device: int) -> Iterator[None]:
    # Leaving `with Device` would create a context on GPU 0 in a thread that had none.
    context = cupy.cuda.driver.ctxGetCurrent()
    cupy.cuda.Device(device).use()
    try:
        yield
    finally:
        # A thread without a context is on GPU 0 anyway. CuPy binds one only before a thread's first
        # kernel, so taking it away again would make the next kernel fail.
        if context or device:
            cupy.cuda.driver.ctxSetCurrent(context)


@contextmanager
def on_stream(device: int, stream: Any) -> Iterator[None]:
    with _on_device(device):
        # Leaving `with stream` would forget a stream that the caller chose with use().
        previous = cupy.cuda.get_current_stream()
        (cupy.cuda.Stream(non_blocking=True) if stream is None else stream).use()
        try:
            yield
        finally:
            previous.use()


def mark(device: int) -> Callable[[], bool]:
    event, stream = cupy.cuda.Event(disable_timing=True), handle(cupy.cuda.get_current_stream())
    # That handle means another stream on every thread, but the legacy stream waits for them all.
    shared = _LEGACY_STREAM if stream == _PER_THREAD_STREAM else stream
    cupy.cuda.runtime.eventRecord(event.ptr, shared)

    def reached() -> bool:
        # Event.done would report a failed device as a busy one.
        with _on_device(device):
            status = cupy.cuda.runtime.eventQuery(event.ptr)
        if status not in (0, _NOT_READY):
            raise cupy.cuda.runtime.CUDARuntimeError(status)
        return bool(status == 0)

    return reached


def empty(like: Any, shape: tuple[int, ...]) -> Any:
    return empty_on(like.device.id, like.dtype, shape)


def empty_on(device: int, dtype: Any, shape: tuple[int, ...]) -> Any:
    with _on_device(device):
        return cupy.empty(shape, dtype)


def strides(array: Any) -> tuple[int, ...]:
    return tuple(array.strides)


def packed(array: Any) -> Any:
    if array.flags.c_contiguous:
        return array
    with _on_device(array.device.id):
        return cupy.ascontiguousarray(array)


def address(packed: Any) -> int:
    return int(packed.data.ptr)


def as_bytes(packed: Any) -> Any:
    return cupy.ndarray((packed.nbytes,), np.uint8, packed.data)


def assign(array: Any, packed: Any) -> None:
    cupy.copyto(array, packed)


def upload(data: Bytes) -> Any:
    return cupy.asarray(data)


def download(flat: Any) -> tuple[Bytes, Callable[[], bool]]:
    host = np.frombuffer(cupy.cuda.alloc_pinned_memory(flat.size), np.uint8, flat.size)
    flat.get(out=host, blocking=False)
    arrived = mark(flat.device.id)
    with _downloads_lock:
        _downloads[:] = [*(entry for entry in _downloads if not entry[0]()), (arrived, host)]
    return host, arrived


def copy_to_host(flat: Any, out: Bytes) -> None:
    flat.get(out=out)


def copy_from_host(flat: Any, data: Bytes) -> None:
    flat.set(data)


def as_tensor(flat: Any) -> Any:
    import torch

    # Unlike DLPack, the CUDA array interface also covers managed memory.
    tensor = torch.as_tensor(flat, device=torch.device("cuda", flat.device.id))
    if tensor.data_ptr() != address(flat):
        raise TypeError(f"torch cannot use this array's memory on GPU {flat.device.id} in place")
    return tensor


def for_torch(device: int, stream: Any) -> AbstractContextManager[object]:
    import torch

    from commcheck._buffers.cuda import torch_arrays

    # ExternalStream(0) would be a new stream, not the default one.
    if handle(stream) in (0, _LEGACY_STREAM, _PER_THREAD_STREAM):
        return torch_arrays.on_stream(device, torch.cuda.default_stream(device))
    return torch_arrays.on_stream(device, torch.cuda.ExternalStream(handle(stream), device))
