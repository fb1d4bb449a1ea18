"""The private CUDA APIs of torch that commcheck uses."""

import sys


def current_stream_handle(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, in a twentieth of the time."""
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
    return handle


def devices_in_use() -> list[int]:
    """The GPUs on which this process has a context. Asking creates none."""
    torch = sys.modules["torch"]
    devices = range(torch.cuda.device_count())
    return [device for device in devices if torch._C._cuda_hasPrimaryContext(device)]
