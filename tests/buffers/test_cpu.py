"""Every variant that this processor runs, through the extension."""

import ctypes
import mmap
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from buffers.cases import DATA, cpu_cases, oracle
from commcheck._native import crc32c


@pytest.fixture(params=crc32c.variants())
def variant(request):
    crc32c.use_variant(request.param)
    assert crc32c.active_variant() == request.param
    yield
    crc32c.use_variant(crc32c.variants()[0])


@contextmanager
def repeating(action):
    """Runs `action` over and over on another thread."""
    stop = threading.Event()

    def loop():
        while not stop.is_set():
            action()

    thread = threading.Thread(target=loop)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_standard_check_value(variant):
    assert crc32c.extend(b"123456789") == 0xE3069283


def test_extend_matches_the_oracle(variant):
    for offset, size, crc in cpu_cases():
        data = memoryview(DATA)[offset : offset + size]
        assert crc32c.extend(data, crc) == oracle(data, crc), (offset, size)


@pytest.mark.parametrize("uncached", [False, True])
def test_copy_matches_the_oracle_and_spares_the_neighbours(variant, uncached):
    for offset, size, crc in cpu_cases():
        data = memoryview(DATA)[offset : offset + size]
        start = crc % 67
        target = bytearray(start + size + 64)
        window = memoryview(target)[start : start + size]
        assert crc32c.copy(window, data, crc, uncached) == oracle(data, crc), (offset, size)
        assert target == bytes(start) + data + bytes(64)


def test_no_access_outside_the_buffer(variant):
    page, length = mmap.PAGESIZE, 1 << 16
    memory = np.frombuffer(mmap.mmap(-1, length + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    inside = memory[page:-page]
    for size in (size for _, size, _ in cpu_cases() if size <= length):
        for window in (inside[:size], inside[length - size :]):
            expected = crc32c.copy(window, DATA[:size])
            assert crc32c.extend(window) == crc32c.copy(bytearray(size), window) == expected


def test_copy_describes_what_it_wrote_while_the_source_changes(variant):
    source, target = np.zeros(1 << 16, np.uint8), np.zeros(1 << 16, np.uint8)
    with repeating(lambda: np.add(source, 1, out=source)):
        for _ in range(200):
            assert crc32c.copy(target, source) == oracle(target)


def test_more_than_4_gib():
    size = (1 << 32) + 5
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)  # Untouched pages share one page of zeros.
        memory[0], memory[-1] = 1, 2
        assert crc32c.extend(memory) == oracle(memory)


@settings(derandomize=True, deadline=None)
@given(st.binary(max_size=300), st.integers(0, len(DATA)))
def test_combine_joins_two_checksums(first, size):
    second = DATA[:size]
    assert crc32c.combine(oracle(first), oracle(second), size) == oracle(first + second)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1))
def test_combine_handles_any_size(crc, size):
    # Modulo this polynomial, the powers of x repeat after 2^31 - 1.
    assert crc32c.combine(crc, 0, size) == crc32c.combine(crc, 0, size % (2**31 - 1))


@pytest.mark.parametrize("work", [crc32c.extend, lambda data: crc32c.copy(bytearray(data), data)])
def test_large_inputs_release_the_gil(work):
    ticks = []
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # Now threads switch only where one lets go.
    try:
        with repeating(lambda: ticks.append(time.sleep(1e-4))):
            before, deadline = len(ticks), time.monotonic() + 30
            while len(ticks) == before and time.monotonic() < deadline:
                work(DATA)
            assert len(ticks) > before
    finally:
        sys.setswitchinterval(interval)


def test_bad_arguments_are_refused():
    memory = memoryview(bytearray(8))
    with pytest.raises(ValueError, match="differ in size"):
        crc32c.copy(memory, b"short")
    with pytest.raises(ValueError, match="overlap"):
        crc32c.copy(memory[1:], memory[:-1])
    with pytest.raises(BufferError):
        crc32c.copy(b"read-only", b"123456789")
    with pytest.raises(BufferError):
        crc32c.extend(memory[::2])
    with pytest.raises(ValueError, match=r"'mmx'.*portable"):
        crc32c.use_variant("mmx")
