"""torch.cuda's devices, streams and events.

Queued work runs as late as CUDA allows: only when something that is ordered after it is waited
for. A missing dependency between streams therefore always shows.
"""

import contextlib
import itertools
import threading
import time
from collections import deque

import torch

GPUS = 8
LEGACY, PER_THREAD = 1, 2
CYCLES_A_SECOND = 2e9

contexts = set()  # the GPUs that this process has used
_lock = threading.RLock()
_handles = itertools.count(1000)
_by_handle = {}


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams, self.per_thread = 0, {}, {}


thread = _Thread()


class Stream:
    capturing = False

    def __init__(self, device=None):
        self.device_index = thread.device if device is None else device
        self.cuda_stream = next(_handles)
        self.queued = self._finished = 0
        self.blockers = []  # the streams that it waits for implicitly
        self._steps = deque()
        _by_handle[self.cuda_stream] = self

    def put(self, step):
        """`step()` does the work, and returns False for as long as it cannot finish."""
        assert not self.capturing, "this would have become part of the graph"
        contexts.add(self.device_index)
        with _lock:
            earlier = [(other, other.queued) for other in self.blockers]
            self._steps.append(lambda: all(s.run_to(count) for s, count in earlier) and step())
            self.queued += 1

    def run_to(self, count):
        with _lock:
            while self._finished < count:
                if self._steps[0]() is False:
                    return False
                self._steps.popleft()
                self._finished += 1
        return True

    def wait_stream(self, other):
        self.put(Event().record(other).query)

    def query(self):
        return self.run_to(self.queued)

    def synchronize(self):
        while not self.query():
            time.sleep(0.001)


class Event:
    def __init__(self, enable_timing=False):
        self.enable_timing = enable_timing

    def record(self, stream=None):
        self._stream = stream or current_stream()
        self._stream.put(lambda: True)
        self._count = self._stream.queued
        return self

    def query(self):
        return self._stream.run_to(self._count)


_defaults = [Stream(device) for device in range(GPUS)]
for _stream in _defaults:
    _stream.cuda_stream = 0


def default_stream(device=None):
    return _defaults[thread.device if device is None else device]


def current_stream(device=None):
    device = thread.device if device is None else device
    return thread.streams.get(device, _defaults[device])


def with_handle(handle, device):
    """What the CUDA runtime takes the handle for, on this thread."""
    if handle in (0, LEGACY):
        return _defaults[device]
    if handle != PER_THREAD:
        return _by_handle[handle]
    if device not in thread.per_thread:
        own = thread.per_thread[device] = Stream(device)
        own.blockers.append(_defaults[device])
        _defaults[device].blockers.append(own)
    return thread.per_thread[device]


def _external_stream(handle, device):
    return with_handle(handle, device) if handle else Stream(device)  # as torch does


def set_device(device):
    thread.device = device
    contexts.add(device)


@contextlib.contextmanager
def _on_device(device):
    previous = thread.device
    set_device(device)
    try:
        yield
    finally:
        thread.device = previous


def _set_stream(stream):
    set_device(stream.device_index)  # as torch does
    thread.streams[stream.device_index] = stream


@contextlib.contextmanager
def _on_stream(stream):
    previous = current_stream(stream.device_index)
    thread.streams[stream.device_index] = stream
    try:
        yield
    finally:
        thread.streams[stream.device_index] = previous


@contextlib.contextmanager
def _capture(graph):
    stream = Stream()
    stream.capturing = True
    with _on_stream(stream):
        yield


def sleep(cycles, stream=None):
    end = time.monotonic() + cycles / CYCLES_A_SECOND
    (stream or current_stream()).put(lambda: time.monotonic() >= end)


def _synchronize():
    for stream in list(_by_handle.values()):
        stream.synchronize()


def install():
    vars(torch.cuda).update(
        CUDAGraph=object,
        Event=Event,
        ExternalStream=_external_stream,
        Stream=Stream,
        _sleep=sleep,
        current_device=lambda: thread.device,
        current_stream=current_stream,
        default_stream=default_stream,
        device=_on_device,
        device_count=lambda: GPUS,
        graph=_capture,
        is_current_stream_capturing=lambda: current_stream().capturing,
        set_device=set_device,
        set_stream=_set_stream,
        stream=_on_stream,
        synchronize=_synchronize,
    )
    torch._C._cuda_getCurrentRawStream = lambda device: current_stream(device).cuda_stream
    torch._C._cuda_hasPrimaryContext = contexts.__contains__
