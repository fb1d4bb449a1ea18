"""The part of CuPy that commcheck uses, over NumPy and the emulated runtime."""

import ctypes
import itertools
import threading
from ctypes import c_size_t, c_void_p
from types import SimpleNamespace

import numpy as np


def make_cupy(runtime):
    stream_ids = itertools.count(1000)

    class State(threading.local):
        def __init__(self):
            self.streams = {}

    state = State()

    def current_device():
        return max(runtime.emulator_context() - 1, 0)

    def get_current_stream(device_id=-1):
        return state.streams.get(current_device() if device_id == -1 else device_id, null_stream)

    def copy_async(to, source):
        addresses = c_void_p(to.ctypes.data), c_void_p(source.ctypes.data)
        runtime.emulator_copy_async(
            *addresses, c_size_t(to.nbytes), c_void_p(get_current_stream().ptr)
        )

    class Device:
        def __init__(self, id):
            self.id, self.previous = id, []

        def use(self):
            runtime.cudaSetDevice(self.id)

        def __enter__(self):
            self.previous.append(current_device())
            self.use()

        def __exit__(self, *_):
            runtime.cudaSetDevice(self.previous.pop())

    class Stream:
        def __init__(self, null=False, non_blocking=False):
            self.ptr = 0 if null else next(stream_ids)

        def is_capturing(self):
            return ctypes.c_ssize_t.in_dll(runtime, "emulator_capturing_stream").value == self.ptr

        def use(self):
            state.streams[current_device()] = self

        def __enter__(self):
            self.use()
            return self

        def __exit__(self, *_):
            null_stream.use()  # Like CuPy, it does not return to a stream chosen with use().

    class Event:
        def __init__(self, disable_timing):
            self.ptr = c_void_p()
            runtime.cudaEventCreateWithFlags(ctypes.byref(self.ptr), 0)

    def record(event, stream):
        assert runtime.cudaEventRecord(event, c_void_p(stream)) == 0

    class ndarray:
        def __init__(self, shape, dtype, memptr):
            self.values = memptr.values.reshape(-1).view(dtype).reshape(shape)
            self.device = memptr.device

        def __getattr__(self, name):
            return getattr(self.values, name)

        def __getitem__(self, index):
            return wrap(self.values[index], self.device)

        @property
        def data(self):
            return SimpleNamespace(ptr=self.values.ctypes.data, **vars(self))

        def get(self, out, blocking):
            assert not blocking and self.device.id == current_device()
            copy_async(out, self.values)

    def wrap(values, device=None):
        array = object.__new__(ndarray)
        array.values, array.device = values, device or Device(current_device())
        return array

    null_stream = Stream(null=True)
    return SimpleNamespace(
        ndarray=ndarray,
        asarray=lambda values: wrap(np.array(values)),
        ascontiguousarray=lambda array: wrap(np.ascontiguousarray(array.values)),
        copyto=lambda to, source: np.copyto(to.values, source.values),
        queue_copy=lambda to, source: copy_async(to.values, source),
        cuda=SimpleNamespace(
            Device=Device,
            Stream=Stream,
            Event=Event,
            get_current_stream=get_current_stream,
            alloc_pinned_memory=bytearray,
            driver=SimpleNamespace(
                ctxGetCurrent=runtime.emulator_context, ctxSetCurrent=runtime.emulator_set_context
            ),
            runtime=SimpleNamespace(eventQuery=runtime.cudaEventQuery, eventRecord=record),
        ),
    )
