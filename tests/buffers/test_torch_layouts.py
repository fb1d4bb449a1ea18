"""How tensors become bytes. This part of the torch adapter is the same on the CPU."""

import ctypes

import pytest
import torch
from torch._subclasses import FakeTensorMode

from buffers.torch_layouts import LAYOUTS, values_as_bytes
from commcheck import checksum
from commcheck._buffers.cuda import torch_arrays


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packed_memory_holds_the_values_and_can_be_assigned_back(layout):
    tensor = LAYOUTS[layout]("cpu")
    packed = torch_arrays.packed(tensor)
    flat = torch_arrays.as_bytes(packed)
    in_memory = ctypes.string_at(torch_arrays.address(packed), packed.nbytes)
    assert in_memory == flat.numpy().tobytes() == values_as_bytes(tensor)

    flat.numpy()[:] = 1
    if packed is not tensor:
        torch_arrays.assign(tensor, packed)
    assert values_as_bytes(tensor) == b"\1" * tensor.nbytes


def test_a_contiguous_tensor_is_not_copied():
    tensor = torch.zeros(4, 4)[1:]
    assert torch_arrays.packed(tensor) is tensor


def test_tensors_without_dense_memory_are_refused():
    with pytest.raises(TypeError, match="dense"):
        torch_arrays.packed(torch.eye(2).to_sparse())
    with FakeTensorMode(), pytest.raises(TypeError, match="FakeTensor"):
        torch_arrays.packed(torch.zeros(8))


@pytest.mark.parametrize("read", [torch_arrays.packed, checksum])
@pytest.mark.parametrize(
    "view",
    [lambda t: t, lambda t: t[2:], lambda t: t.T, lambda t: t[:, 3], lambda t: t[3, 3].expand(99)],
)
@pytest.mark.parametrize("left", [0, 4, 63])
def test_a_storage_that_has_shrunk_is_refused(read, view, left):
    tensor = view(torch.zeros(4, 4))
    read(tensor)
    tensor.untyped_storage().resize_(left)  # As FSDP does between uses of a parameter.
    with pytest.raises(ValueError, match="freed or shrunk"):
        read(tensor)
