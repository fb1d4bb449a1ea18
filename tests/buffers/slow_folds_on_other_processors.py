"""A reduction has the same bits on processors that QEMU emulates as on this one."""

import numpy as np
import pytest

from buffers.cases import run
from buffers.test_fold import CASES
from buffers.test_other_processors import build
from commcheck._native import reduce


@pytest.mark.parametrize(
    ("arch", "cpu", "variant"),
    [
        ("aarch64", "cortex-a53", "portable"),
        ("x86_64", "core2duo", "portable"),
        ("x86_64", "Haswell", "avx2"),  # without VPCLMULQDQ
    ],
)
def test_folds_have_the_same_bits(tmp_path, arch, cpu, variant):
    sources = np.random.default_rng(0).integers(0, 256, (3, 100_016), "u1")
    sources.tofile(tmp_path / "data")
    stdin = "\n".join(map(" ".join, CASES))
    program = build(arch, "run_folds")
    chosen, *lines = run(
        f"qemu-{arch}", "-cpu", cpu, program, tmp_path / "data", stdin=stdin
    ).splitlines()
    assert chosen == variant
    for case, line in zip(CASES, lines, strict=True):
        here = reduce.fold(*case, np.empty_like(sources[0]), list(sources), [1, 3])
        assert list(map(int, line.split())) == here, case
