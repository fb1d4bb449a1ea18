"""The kernel's source on the CPU, past 4 GiB. Slow, so only `make cuda-check` runs it."""

import mmap

import numpy as np
import pytest

from buffers.cases import oracle_digests
from buffers.cuda_on_cpu.build import extension_module, load


@pytest.fixture(scope="module")
def module():
    return load(extension_module())


@pytest.mark.parametrize("chunk_size", [1 << 16, 1 << 62])
def test_more_than_4_gib(module, chunk_size):
    memory = mmap.mmap(-1, (1 << 32) + 200_003, flags=mmap.MAP_PRIVATE)
    data = np.frombuffer(memory, np.uint8)[3:]  # Untouched pages share one page of zeros.
    data[np.random.default_rng(0).integers(len(data), size=1000)] = 7
    data[[0, 1 << 31, 1 << 32, -1]] = 1, 2, 3, 4

    launch = module.Launch(0, 0, [(data.ctypes.data, len(data))], chunk_size)
    while not launch.done():
        pass
    assert launch.digests() == [oracle_digests(data, chunk_size)]
