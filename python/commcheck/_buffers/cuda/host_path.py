"""Checksums of device memory without the kernel: copy it to the host and use the CPU."""

from collections.abc import Sequence

from commcheck._buffers.cuda.views import CudaBuffer, refuse_capture
from commcheck._buffers.host_buffer import host_digests


class HostLaunch:
    """Like the kernel, it sees the bytes as they are at this point of the stream."""

    def __init__(self, buffers: Sequence[CudaBuffer], chunk_size: int) -> None:
        self._chunk_size = chunk_size
        self._count = len(buffers)
        self._downloads = {}
        for index, buffer in enumerate(buffers):
            if buffer.size:
                with buffer.on_stream():
                    refuse_capture(buffer.library, buffer.device, buffer.stream_handle)
                    self._downloads[index] = buffer.library.download(buffer.flat())

    def done(self) -> bool:
        return all(arrived() for _, arrived in self._downloads.values())

    def digests(self) -> list[list[int]]:
        found = {
            i: host_digests([data], self._chunk_size) for i, (data, _) in self._downloads.items()
        }
        return [found.get(index, []) for index in range(self._count)]
