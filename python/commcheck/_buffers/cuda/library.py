"""What commcheck needs from a library of CUDA arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

from commcheck._buffers.host_buffer import Bytes


class ArrayLibrary(Protocol):
    """Methods that queue work do so on the current stream; `on_stream` chooses it."""

    def current_stream(self, array: Any) -> tuple[int, Any]:
        """The array's device, and the library's current stream on that device."""

    def current_handle(self, array: Any) -> tuple[int, int]:
        """The same with the stream's cudaStream_t, which is quicker to get."""

    def handle(self, stream: Any) -> int:
        """The stream's cudaStream_t."""

    def is_capturing(self, device: int) -> bool:
        """Whether the device's current stream is recording a CUDA graph."""

    def on_stream(self, device: int, stream: Any) -> AbstractContextManager[object]:
        """Makes both current. With None, a side stream that does not wait for the caller's."""

    def mark(self, device: int) -> Callable[[], bool]:
        """A way to ask whether the work queued so far has ended. It raises if the device failed."""

    def empty(self, like: Any, shape: tuple[int, ...]) -> Any:
        """A new array with the dtype and device of `like`."""

    def strides(self, array: Any) -> tuple[int, ...]:
        """In bytes."""

    def packed(self, array: Any) -> Any:
        """The array itself if its memory holds its values in row-major order, else such a copy."""

    def address(self, packed: Any) -> int: ...

    def as_bytes(self, packed: Any) -> Any:
        """A flat uint8 array over the same memory."""

    def assign(self, array: Any, packed: Any) -> None: ...

    def upload(self, data: Bytes) -> Any: ...

    def download(self, flat: Any) -> tuple[Bytes, Callable[[], bool]]:
        """Starts a copy to the host. Returns its destination and a way to ask if it is there."""

    def copy_to_host(self, flat: Any, out: Bytes) -> None:
        """Blocks until the stream has come this far."""

    def copy_from_host(self, flat: Any, data: Bytes) -> None:
        """May block. `data` must stay as it is until the stream has come this far."""

    def as_tensor(self, flat: Any) -> Any:
        """A torch tensor over the same memory, for a backend."""

    def for_torch(self, device: int, stream: Any) -> AbstractContextManager[object]:
        """Within `on_stream`: orders torch's work with that of `stream` too."""
