"""Decides once per device whether the kernel may be trusted there."""

import threading
from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np

from commcheck._base import Deadline, Future, log
from commcheck._buffers.cuda.library import ArrayLibrary
from commcheck._buffers.cuda.pending import DigestLaunch, wait_for_gpu
from commcheck._buffers.host_buffer import host_digests

Kernel = Callable[[int, int, Sequence[tuple[int, int]], int], DigestLaunch]

_SAMPLE_SIZE = 1 << 20
# (offset, size): short, misaligned at either end, and several chunks with a partial last one.
_RANGES = [(0, 1), (3, 9), (0, 0), (16, 4096), (129, 70_001), (0, _SAMPLE_SIZE)]
# (ranges, chunk size). The last is long enough to get the largest tiles.
_LAUNCHES = [(_RANGES, 1 << 16), (_RANGES, 1 << 62), ([(5, _SAMPLE_SIZE - 7)] * 130, 1 << 18)]

_lock = threading.Lock()
_tests: dict[int, Future[str]] = {}
_trusted: dict[int, Kernel | None] = {}
_warned: set[str] = set()


def trusted_kernel(library: ArrayLibrary, device: int, deadline: Deadline | None) -> Kernel | None:
    """The kernel if it is built and gives right answers on this device; else None and a warning."""
    if device not in _trusted:
        _trusted[device] = _decide(library, device, deadline)
    return _trusted[device]


def _decide(library: ArrayLibrary, device: int, deadline: Deadline | None) -> Kernel | None:
    try:
        kernel: Kernel = import_module("commcheck._native_cuda").Launch
    except ImportError as error:
        _warn_once(
            f"its CUDA module is not available ({error}). For the fast path, install the CUDA "
            "toolkit and reinstall commcheck with `pip install --force-reinstall --no-deps "
            "--no-cache-dir -C cmake.define.COMMCHECK_CUDA=ON` and the source that you used before"
        )
        return None

    with _lock:
        if device not in _tests:
            # Loading a kernel and allocating can block behind a hung kernel.
            _tests[device] = Future(lambda: _failure_of(kernel, library, device))
    test = _tests[device]
    wait_for_gpu(lambda: test.wait(0), device, deadline)
    if failure := test.result():
        _warn_once(
            f"its kernel failed the self-test on GPU {device} ({failure}). For the fast path, "
            "use a driver from 525 on, and build commcheck with a CUDA toolkit that supports this "
            "GPU and that driver"
        )
        return None
    return kernel


def _failure_of(kernel: Kernel, library: ArrayLibrary, device: int) -> str:
    try:
        _self_test(kernel, library, device)
    except Exception as error:
        return str(error) or type(error).__name__
    return ""


def _self_test(kernel: Kernel, library: ArrayLibrary, device: int) -> None:
    sample = np.random.default_rng(0).integers(256, size=_SAMPLE_SIZE, dtype=np.uint8)
    with library.on_stream(device, None):
        on_device = library.upload(sample)
        base = library.address(on_device)
        stream = library.handle(library.current_stream(on_device)[1])
        for ranges, chunk_size in _LAUNCHES:
            launch = kernel(device, stream, [(base + at, size) for at, size in ranges], chunk_size)
            expected = [host_digests([sample[at : at + size]], chunk_size) for at, size in ranges]
            wait_for_gpu(launch.done, device, None)
            if launch.digests() != expected:
                raise RuntimeError("its checksums differ from the CPU's")


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        log.warn(
            f"commcheck copies CUDA arrays to the host to check them, which is slow: {reason}."
        )
