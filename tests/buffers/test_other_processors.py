"""Dispatch and results on processors that QEMU emulates."""

import functools

import pytest

from buffers.cases import DATA, ROOT, build_folder, cpu_cases, oracle, require, run


@functools.cache
def build(arch, program="run_variants"):
    compiler = f"{arch}-linux-gnu-g++"
    require("cmake", compiler, f"qemu-{arch}")
    options = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": arch, "CXX_COMPILER": compiler}
    defines = [f"-DCMAKE_{name}={value}" for name, value in options.items()]
    with build_folder(arch) as folder:
        run("cmake", "-S", ROOT / "tests/buffers/native", "-B", folder, *defines)
        run("cmake", "--build", folder, "--target", program, "--parallel", "2")
    return folder / program


@pytest.mark.parametrize(
    ("arch", "cpu", "variants"),
    [
        ("aarch64", "cortex-a53", ["armv8-pmull", "armv8", "portable"]),
        ("x86_64", "core2duo", ["portable"]),
        ("x86_64", "Nehalem", ["portable"]),  # SSE4.2 without PCLMULQDQ
        ("x86_64", "Westmere", ["sse4.2", "portable"]),  # no AVX
        ("x86_64", "Haswell", ["sse4.2", "portable"]),  # AVX2 without VPCLMULQDQ
    ],
)
def test_processor_gets_its_variants_and_they_match_the_oracle(tmp_path, arch, cpu, variants):
    program, cases = build(arch), cpu_cases()
    (tmp_path / "data").write_bytes(DATA)
    stdin = "\n".join(" ".join(map(str, case)) for case in cases)
    output = run(f"qemu-{arch}", "-cpu", cpu, program, tmp_path / "data", stdin=stdin)

    default, *lines = output.splitlines()
    results = {name: list(map(int, values)) for name, *values in map(str.split, lines)}
    assert default == variants[0]
    assert list(results) == variants
    expected = [oracle(DATA[at : at + size], crc) for at, size, crc in cases for _ in range(3)]
    for name, values in results.items():
        assert values == expected, name
