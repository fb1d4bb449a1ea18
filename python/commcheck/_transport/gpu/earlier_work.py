"""For calls that read a CUDA array on the caller's thread, which a hung GPU would block."""

from typing import Any

from commcheck._base import Deadline
from commcheck._buffers.cuda import gpu_of, wait_for_gpu
from commcheck._comm import own_call

# Of the time that is left, so that this rank's error reaches the others before their deadline.
_SHARE = 0.9


def await_values(array: Any) -> None:
    """Polls until the array's stream is empty. Raises GpuStuckError within the call's deadline."""
    library, device, stream = gpu_of(array)
    call = own_call()
    deadline = None if call is None else Deadline(_SHARE * call.remaining)
    with library.on_stream(device, stream):
        wait_for_gpu(library.mark(device), device, deadline)
