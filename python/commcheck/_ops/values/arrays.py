"""Tensors and arrays as nodes."""

import sys
from typing import Any

import numpy as np

from commcheck import _torch
from commcheck._buffers import checksum, host
from commcheck._ops.classes import attributes_of, package_of
from commcheck._ops.values.node import Fields, Node, name_class
from commcheck._ops.values.scalars import is_plain
from commcheck._torch import objects


def is_array(value: Any) -> bool:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return is_numpy or host.is_tensor(value) or host.is_on_gpu(value)


def take_array_apart(array: Any) -> Node:
    if host.is_on_gpu(array):
        from commcheck._transport.gpu import await_values

        await_values(array)
    values = _of_tensor(array) if host.is_tensor(array) else _of_array(array)
    kind = type(array)
    own_class = package_of(kind) not in ("torch", "numpy", "cupy")
    attributes = attributes_of(array)
    if not own_class:
        # Frameworks hang their own state on tensors, such as each rank's gradient buffer.
        attributes = {n: a for n, a in attributes.items() if n[:1] != "_" and is_plain(a)}
        if not attributes or isinstance(array, np.ndarray):
            return values
    return Node(name_class(kind), Fields({"": values, ".__class__": kind} | Fields.of(attributes)))


def _of_tensor(tensor: Any) -> Node:
    if _torch.wraps_other_tensors(tensor) or objects.is_fsdp_shard(tensor):
        raise TypeError(
            f"this {type(tensor).__name__} is sharded or wraps other tensors, so ranks may hold "
            "different parts of it. Pass the FSDP model that it belongs to, or a whole tensor"
        )
    if tensor.is_meta:
        raise TypeError("a tensor on the meta device has no values")
    if tensor.is_nested:
        return Node("nested tensor", tensor.unbind())
    if tensor.is_quantized:
        parts = {"int_repr()": tensor.int_repr(), "dequantize()": tensor.dequantize()}
        return Node(_name(tensor), Fields.of(parts))
    if tensor.is_mkldnn:
        tensor = tensor.to_dense()
    if tensor.layout is not sys.modules["torch"].strided:
        sparse = tensor.detach().to_sparse_coo().coalesce()
        parts = {"indices()": sparse.indices(), "values()": sparse.values()}
        return Node(f"sparse {_name(tensor)}", Fields.of(parts))
    values = tensor if tensor.is_cuda else tensor.cpu()
    return Node(f"{_name(tensor)}, checksum {checksum(values):08x}")


def _of_array(array: Any) -> Node:
    dtype = array.dtype
    if isinstance(array, np.ma.MaskedArray):
        parts = {"mask": np.ma.getmaskarray(array), "filled()": array.filled()}
        return Node(f"masked {_name(array)}", Fields.of(parts))
    if isinstance(array, np.ndarray):
        array = np.asarray(array)
    # The memory of these holds addresses or padding, which differ between equal arrays.
    if dtype.names:
        columns = Fields({f"[{name!r}]": array[name] for name in dtype.names})
        return Node(f"records {array.shape} of {dtype.names}", columns)
    if dtype.hasobject or dtype.char in "gG":
        return Node(_name(array), list(array.flat))
    return Node(f"{_name(array)}, checksum {checksum(array):08x}")


def _name(array: Any) -> str:
    return f"{str(array.dtype).removeprefix('torch.')} {tuple(array.shape)}"
