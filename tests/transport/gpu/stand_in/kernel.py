"""commcheck._native_cuda. tests/buffers runs the real kernel's source."""

import ctypes
import weakref

from commcheck._native import crc32c

from . import streams


class Launch:
    def __init__(self, device, stream, buffers, chunk_size):
        self._buffers, self._chunk_size = buffers, chunk_size
        queue, launch = streams.with_handle(stream, device), weakref.ref(self)
        queue.put(lambda: launch() and launch()._run())  # A dropped launch may outlive its memory.
        self.done = streams.Event().record(queue).query

    def _run(self):
        step = self._chunk_size
        views = [memoryview((ctypes.c_char * n).from_address(at)) for at, n in self._buffers]
        self._digests = [
            [crc32c.extend(view[at : at + step]) for at in range(0, len(view), step)]
            for view in views
        ]

    def digests(self):
        return self._digests
