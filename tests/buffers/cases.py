"""Inputs shared by the checksum tests, and the outside library that judges them."""

import contextlib
import fcntl
import random
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = random.Random(0).randbytes((1 << 20) + (1 << 17))


def oracle(data, crc=0):
    import crc32c  # The GPU tests take only inputs from here, and run where this is missing.

    return crc32c.crc32c(data, crc)


def cpu_cases():
    """(offset, size, crc): every short size, and sizes around each switch between loops."""
    rng = random.Random(1)
    block_sizes = [64 * (72 + stride) + stride for stride in (64, 128, 256)]
    edges = [8192, *block_sizes, *(2 * size for size in block_sizes)]
    sizes = [
        *range(1100),
        *(edge + step for edge in edges for step in (-1, 0, 1, 31, 63, 64, 127, 255, 300)),
        *(rng.randrange(100_000) for _ in range(20)),
        1 << 20,
        (1 << 20) + 54_321,
    ]
    return [(rng.randrange(64), size, rng.getrandbits(32)) for size in sizes]


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


def run(*command, stdin=""):
    """The output of a command that must succeed."""
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@contextlib.contextmanager
def build_folder(name):
    """It is kept, so that all workers and later runs share one build."""
    folder = ROOT / "build/tests" / name
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def oracle_digests(data, chunk_size):
    view = memoryview(data)
    return [oracle(view[at : at + chunk_size]) for at in range(0, len(view), chunk_size)]


def kernel_launches():
    """(chunk size, [(offset, size), ...]), with ranges of DATA around each edge in the kernel."""
    rng, chunk = random.Random(2), 1 << 16
    edges = [128, 512, 4096, 8 * 4096, chunk, 2 * chunk]
    offsets = [0, 1, 15, 16, 127, 128, 500]
    launches = [
        (chunk, [(offset, size) for offset in range(17) for size in range(35)]),
        (chunk, [(0, 0)]),
        (1 << 40, [(offset, 1 << 20) for offset in (0, 3)]),
    ]
    for edge in edges:
        sizes = [edge + step for step in (-17, -1, 0, 1, 3, 16)]
        launches.append((chunk, [(offset, size) for offset in offsets for size in sizes]))
    for count in (1, 63, 64, 65):
        launches.append(
            (chunk, [(rng.randrange(512), rng.randrange(1, 99_999)) for _ in range(count)])
        )
    for mib in (33, 65, 129):  # Longer launches get larger tiles.
        ranges = [(rng.choice(offsets), (1 << 20) + rng.randrange(99_999)) for _ in range(mib)]
        launches.append((rng.choice([chunk, 8 * chunk]), ranges))
    return launches
