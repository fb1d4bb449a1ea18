"""What compute-sanitizer watches. racecheck follows every table read, so the inputs are small, and
the kernel is called without its self-test."""

import numpy as np
import pytest
import torch

from buffers.cases import DATA
from commcheck._buffers.host_buffer import host_digests

CHUNK = 1 << 16


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1, 127])
def test_buffers_that_end_with_their_allocation(offset):
    from commcheck._native_cuda import Launch

    sizes = [1, 15, 16, 17, 511, 4095, 4096, 4097, CHUNK, 2 * CHUNK + 3]
    values = [np.frombuffer(DATA, np.uint8, offset + size) for size in sizes]
    buffers = [torch.tensor(each, device="cuda:0")[offset:] for each in values]
    launch = Launch(0, 0, [(buffer.data_ptr(), len(buffer)) for buffer in buffers], CHUNK)
    torch.cuda.synchronize()
    assert launch.done()
    assert launch.digests() == [host_digests([each[offset:]], CHUNK) for each in values]
