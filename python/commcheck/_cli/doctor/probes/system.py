"""Limits, shared memory, and the PCIe settings that matter to GPUs."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_FIRST_EXTENDED_CAPABILITY = 0x100
_ACS_CAPABILITY = 0x000D
_ACS_REDIRECT = 0b1100  # P2P request and completion redirect


def run(emit: Callable[..., None]) -> None:
    process = psutil.Process()
    emit(
        descriptors=process.rlimit(psutil.RLIMIT_NOFILE)[0],
        locked_memory=process.rlimit(psutil.RLIMIT_MEMLOCK)[0],
        rdma_devices=sorted(path.name for path in Path("/sys/class/infiniband").glob("*")),
    )
    if os.access("/dev/shm", os.W_OK):
        usage = psutil.disk_usage("/dev/shm")
        emit(shm={"free": usage.free, "total": usage.total})
    else:
        emit(shm=None)
    emit(step="reading the GPUs' PCIe settings")
    emit(pcie=read_pcie(Path("/sys/bus/pci/devices")))


def read_pcie(devices: Path) -> dict[str, Any]:
    gpus = [
        device.resolve()
        for device in sorted(devices.glob("*"))
        if (device / "vendor").read_text().strip() == _NVIDIA
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
    ]
    bridges = {parent for gpu in gpus for parent in gpu.parents if (parent / "config").exists()}
    configs = {bridge.name: (bridge / "config").read_bytes() for bridge in sorted(bridges)}
    modes = [gpu / "iommu_group" / "type" for gpu in gpus]
    return {
        "iommu": any(mode.exists() and mode.read_text().startswith("DMA") for mode in modes),
        "acs_bridges": [name for name, config in configs.items() if _redirects(config)],
        # Only root can read beyond the first 64 bytes.
        "acs_readable": all(len(config) > 64 for config in configs.values()),
    }


def _redirects(config: bytes) -> bool:
    offset, seen = _FIRST_EXTENDED_CAPABILITY, set()
    while _FIRST_EXTENDED_CAPABILITY <= offset <= len(config) - 8 and offset not in seen:
        seen.add(offset)
        header, _, control = struct.unpack_from("<IHH", config, offset)
        if header & 0xFFFF == _ACS_CAPABILITY:
            return bool(control & _ACS_REDIRECT)
        offset = header >> 20
    return False
