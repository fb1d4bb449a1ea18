"""Chooses the `Array` for a program's value, or for one that another rank has described."""

import ast
import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from commcheck._buffers import host
from commcheck._buffers.interface import Array


def array_of(value: Any) -> Array:
    if (array := host.on_host(value)) is not None:
        return array
    if not host.is_on_gpu(value):
        raise host.unsupported(value)
    from commcheck._buffers.cuda import CudaArray

    return CudaArray(value)


def kind_of(array: Array) -> tuple[str, str, int]:
    """What another rank needs to make such an array: library and device, dtype, and item size."""
    if host.is_tensor(array.original):
        return array.device_type or "cpu", array.dtype, array.itemsize
    return "cupy" if array.gpu else "numpy", _write_dtype(array.original.dtype), array.itemsize


def example_of(kind: Sequence[Any], own_gpu: Callable[[], int]) -> Array:
    """An array of that kind with no elements."""
    place, dtype, _ = kind
    if place == "numpy":
        return array_of(np.empty(0, _read_dtype(dtype)))
    if place == "cupy":
        from commcheck._buffers.cuda import cupy_arrays

        return array_of(cupy_arrays.empty_on(own_gpu(), _read_dtype(dtype), (0,)))
    torch = import_module("torch")
    device = torch.device(place, own_gpu()) if place == "cuda" else place
    return array_of(torch.empty(0, dtype=getattr(torch, dtype), device=device))


@functools.lru_cache(maxsize=64)
def _write_dtype(dtype: Any) -> str:
    text = repr(np.lib.format.dtype_to_descr(dtype))
    if _read_dtype(text) != dtype:
        raise TypeError(f"dtype {dtype} cannot be described to other ranks; use the object calls")
    return text


@functools.lru_cache(maxsize=64)
def _read_dtype(text: str) -> Any:
    return np.lib.format.descr_to_dtype(ast.literal_eval(text))
