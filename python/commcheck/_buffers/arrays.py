"""Chooses the `Array` for a program's value."""

from typing import Any

from commcheck._buffers import host
from commcheck._buffers.interface import Array


def array_of(value: Any) -> Array:
    if (array := host.on_host(value)) is not None:
        return array
    if not host.is_on_gpu(value):
        raise host.unsupported(value)
    from commcheck._buffers.cuda import CudaArray

    return CudaArray(value)
