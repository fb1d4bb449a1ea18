"""The public checksum."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from commcheck._buffers import host
from commcheck._native import crc32c

_BLOCK_BYTES = 4 << 20


def checksum(data: Any) -> int:
    """Returns the CRC32C of the values of `data` in row-major order. It involves no other rank.

    `data` is a tensor, a NumPy or CuPy array, or a bytes-like object. Equal values give equal
    checksums whatever their strides and device.
    """
    if isinstance(data, bytes | bytearray):
        return crc32c.extend(data)
    if host.is_on_gpu(data):
        return _device_checksum()(data)
    if not isinstance(data, np.ndarray) and not host.is_tensor(data):
        try:
            data = np.asarray(data if isinstance(data, np.generic) else memoryview(data))
        except TypeError:
            raise TypeError(
                f"checksum takes a tensor, an array or bytes, not {type(data).__name__}"
            ) from None
    return _extend(host.host_array(data).values(), 0)


@cache
def _device_checksum() -> Callable[[Any], int]:
    from commcheck._buffers import cuda

    return cuda.checksum


def _extend(values: Any, crc: int) -> int:
    """Copies strided values a block at a time, never as a whole."""
    if values.flags.c_contiguous or values.nbytes <= _BLOCK_BYTES or values.size == 1:
        return crc32c.extend(host.flatten(values).data, crc)
    if len(values) == 1:
        return _extend(values[0], crc)
    rows = max(1, _BLOCK_BYTES * len(values) // values.nbytes)
    for start in range(0, len(values), rows):
        crc = _extend(values[start : start + rows], crc)
    return crc
