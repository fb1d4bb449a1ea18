import array

import crc32c
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from commcheck import checksum
from commcheck._buffers import host


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=4, min_side=0))
def test_any_view_gives_the_checksum_of_its_values(data, shape):
    dtype = data.draw(st.sampled_from(["u1", "i2", "f4", "c16"]))
    base = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
    view = np.asarray(base[data.draw(arrays.basic_indices(shape))])
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    expected = crc32c.crc32c(view.tobytes())
    assert checksum(view) == expected
    assert checksum(torch.from_numpy(view.copy(order="F"))) == expected


def test_large_strided_values():
    base = np.random.default_rng(0).integers(0, 2**32, (3, 1500, 2000), np.uint32)
    for view in (base.T, base[:, ::2], base[:1, :, 1:], base.reshape(-1)[::3]):
        assert checksum(view) == crc32c.crc32c(view.tobytes())


def test_bytes_like_objects():
    digits = b"123456789"
    likes = [digits, bytearray(digits), array.array("B", digits), memoryview(digits[::-1])[::-1]]
    assert {checksum(like) for like in likes} == {0xE3069283}
    assert checksum(np.float32(1.5)) == checksum(torch.tensor(1.5))
    with pytest.raises(TypeError, match="not str"):
        checksum("text")


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3))
def test_a_destination_is_refused_exactly_when_its_elements_overlap(axes):
    shape, strides = zip(*axes, strict=True)
    view = np.lib.stride_tricks.as_strided(np.arange(255, dtype="u1")[127:], shape, strides)
    if len(np.unique(view)) == view.size:
        assert host.host_array(view).open().size == view.size
    else:
        with pytest.raises(ValueError, match="share memory"):
            host.host_array(view).open()
