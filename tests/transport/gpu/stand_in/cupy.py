"""The part of CuPy that the collectives use. Its current stream is not torch's."""

import threading
from types import SimpleNamespace

import numpy as np
import torch

from . import streams
from .tensors import bytes_to_host, on_gpu


class _Thread(threading.local):
    def __init__(self):
        self.streams = {}
        self.has_context = False
        self.ensured = set()  # the devices for which CuPy has bound a context here, once


_thread = _Thread()


class Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = streams.Stream().cuda_stream if ptr is None else ptr

    def use(self):
        _thread.streams[streams.thread.device] = self

    def is_capturing(self):
        return _queue().capturing


Stream.null, Stream.ptds = Stream(ptr=0), Stream(ptr=streams.PER_THREAD)


def _current_stream(device=None):
    return _thread.streams.get(streams.thread.device if device is None else device, Stream.null)


def _queue():
    return streams.with_handle(_current_stream().ptr, streams.thread.device)


def _set_device(index):
    streams.set_device(index)
    _thread.has_context = True


def _device(index):
    return SimpleNamespace(id=index, use=lambda: _set_device(index))


class ndarray:
    def __init__(self, shape, dtype, memptr):
        self._values = memptr.values.reshape(-1).view(dtype).reshape(shape)
        self.device = memptr.device

    def __getattr__(self, name):
        assert name in ("dtype", "flags", "itemsize", "nbytes", "shape", "size", "strides"), name
        return getattr(self._values, name)

    def __getitem__(self, index):
        return _wrap(self._values[index], self.device.id)

    @property
    def data(self):
        values = self._values
        return SimpleNamespace(ptr=values.ctypes.data, values=values, device=self.device)

    def get(self, out=None, blocking=True):
        out = np.empty(self.shape, self.dtype) if out is None else out
        bytes_to_host[self.device.id] += self.nbytes
        _copy(out, self._values)
        if blocking:
            _queue().synchronize()
        return out

    def set(self, values):
        _copy(self._values, values)


def _wrap(values, gpu):
    array = object.__new__(ndarray)
    array._values, array.device = values, _device(gpu)
    return array


def _copy(target, source):
    _queue().put(lambda: np.copyto(target, source))


def empty(shape, dtype):
    streams.contexts.add(streams.thread.device)
    return _wrap(np.full(shape, 99, dtype), streams.thread.device)


def asarray(values):
    array = empty(values.shape, values.dtype)
    array.set(values.copy())
    return array


def copyto(target, source):
    """A kernel, which CuPy launches through the driver."""
    if streams.thread.device not in _thread.ensured:
        _thread.ensured.add(streams.thread.device)
        _thread.has_context = True
    assert _thread.has_context, "CUDA_ERROR_INVALID_CONTEXT"
    _copy(target._values, source._values)


def ascontiguousarray(array):
    copy = empty(array.shape, array.dtype)
    copyto(copy, array)
    return copy


def _as_tensor(data, *arguments, plain=torch.as_tensor, **options):
    if isinstance(data, ndarray):
        return on_gpu(torch.from_numpy(data._values), data.device.id)
    return plain(data, *arguments, **options)


def _get_context():
    return streams.thread.device + 1 if _thread.has_context else 0


def _set_context(context):
    streams.thread.device, _thread.has_context = max(context - 1, 0), bool(context)


def install():
    torch.as_tensor = _as_tensor


cuda = SimpleNamespace(
    Device=_device,
    Event=lambda disable_timing: SimpleNamespace(ptr=streams.Event()),
    Stream=Stream,
    alloc_pinned_memory=bytearray,
    get_current_stream=_current_stream,
    driver=SimpleNamespace(ctxGetCurrent=_get_context, ctxSetCurrent=_set_context),
    runtime=SimpleNamespace(
        eventQuery=lambda event: 0 if event.query() else 600,
        eventRecord=lambda event, ptr: event.record(
            streams.with_handle(ptr, streams.thread.device)
        ),
    ),
)
