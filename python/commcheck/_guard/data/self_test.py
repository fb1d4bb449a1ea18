"""Decides once per device whether values may be read there."""

from __future__ import annotations

from importlib import import_module
from typing import Any, TypeAlias

import numpy as np

from commcheck._base import Future, log, name_exception, timings
from commcheck._buffers.cuda import trusted_kernel, wait_for_gpu
from commcheck._native import sums

Scheme: TypeAlias = tuple[int, int, int]  # the type, the number of elements, the seed of the signs

SUMMARY = np.dtype("f8, f8, u8, u8, u4, u4")  # see csrc/sums/summary.h

_SAMPLE = 1 << 18
_ITEM_SIZES = (2, 2, 4, 8, 1, 2, 4, 8)

_tests: dict[int, Future[Any]] = {}


def summary_kernel(library: Any, device: int) -> Any:
    """None if it is wrong there or still being tested. Only the first call waits for the test."""
    if device not in _tests:
        # Loading a kernel and allocating can block behind a hung kernel.
        _tests[device] = Future(lambda: _tested_kernel(library, device))
        _tests[device].wait(timings.digests)
    return _tests[device].result() if _tests[device].wait(0) else None


def _tested_kernel(library: Any, device: int) -> Any:
    try:
        kernel = import_module("commcheck._native_cuda").SummaryLaunch
        _compare_with_host(kernel, library, device)
        if trusted_kernel(library, device, None):
            return kernel
        reason = "its checksums are wrong there"
    except Exception as error:
        reason = name_exception(error)
    log.warn(
        f"commcheck guard: does not check the values on GPU {device}: its CUDA module is missing "
        f"or has failed the self-test ({reason})"
    )
    return None


def _compare_with_host(kernel: Any, library: Any, device: int) -> None:
    # No type reads these bytes as a value that is huge or not finite, but for the last.
    sample = np.random.default_rng(0).integers(256, size=_SAMPLE, dtype=np.uint8) & 0xBF
    sample[-8:] = 0xFF
    with library.on_stream(device, None):
        on_device = library.upload(sample)
        stream = library.handle(library.current_stream(on_device)[1])
        for kind, size in enumerate(_ITEM_SIZES):
            # The second scheme has several tiles in a chunk.
            for total in (_SAMPLE + 99, 5_000_001):
                scheme = kind, total, 0x1234_5678_9ABC_DEF0
                ranges = [(size, 3, 70), (0, 73, 0), (0, total - _SAMPLE // size, _SAMPLE // size)]
                here, there = (
                    [(base + offset, first, count) for offset, first, count in ranges]
                    for base in (sample.ctypes.data, library.address(on_device))
                )
                launch = kernel(device, stream, scheme, there)
                wait_for_gpu(launch.done, device, None)
                if not are_alike(launch.summaries(), sums.summarize(scheme, here)):
                    raise RuntimeError("its sums differ from the CPU's")


def are_alike(one: bytes, other: bytes) -> bool:
    """But for the order in which doubles were added."""
    a, b = np.frombuffer(one, SUMMARY), np.frombuffer(other, SUMMARY)
    finite = np.isfinite(b["f1"])
    return bool(
        all((a[name] == b[name]).all() for name in ("f2", "f3", "f4"))
        and np.allclose(a["f1"], b["f1"], rtol=1e-12, atol=0, equal_nan=True)
        and (abs(a["f0"][finite] - b["f0"][finite]) <= 1e-12 * np.sqrt(b["f1"][finite])).all()
    )
