"""The private CUDA APIs of torch that commcheck uses."""

import ctypes
import os
import socket
import sys
import uuid
from typing import Any


def current_stream_handle(device: int) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, in a twentieth of the time."""
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
    return handle


def devices_in_use() -> list[int]:
    """The GPUs on which this process has a context. Asking creates none."""
    torch = sys.modules["torch"]
    devices = range(torch.cuda.device_count())
    return [device for device in devices if torch._C._cuda_hasPrimaryContext(device)]


def uuid_of(device: int) -> str:
    """Before torch 2.5 only the driver tells it."""
    properties = sys.modules["torch"].cuda.get_device_properties(device)
    if hasattr(properties, "uuid"):
        return str(properties.uuid)
    handle, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
        # The second version tells MIG instances apart.
        if not (
            driver.cuDeviceGet(ctypes.byref(handle), device)
            or driver.cuDeviceGetUuid_v2(found, handle)
        ):
            return str(uuid.UUID(bytes=found.raw))
    except (OSError, AttributeError):  # ROCm, or a driver before CUDA 11.4
        pass
    return f"unknown to process {os.getpid()} on {socket.gethostname()}"  # so equal to no other


def bus_id(gpu: Any) -> str | None:
    """From a GPU's properties, as nccl-tests prints it. Not every release tells."""
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
