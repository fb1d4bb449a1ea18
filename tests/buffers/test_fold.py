"""The reduction kernels against torch's and NumPy's arithmetic, on every instruction set."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import features
from commcheck._buffers import blocks_of
from commcheck._buffers.cuda.fold import fold as fold_by_torch
from commcheck._native import crc32c, reduce

NARROW = ["float16", "bfloat16"]
FLOAT8 = features.dtypes("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
INTEGERS = features.dtypes(*(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
DTYPES = ["bool", *INTEGERS, *NARROW, *FLOAT8, "float32", "float64", *COMPLEX]
OPS = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
CASES = [(dtype, op) for dtype in DTYPES for op in OPS if reduce.supports(dtype, op)]


@pytest.fixture(autouse=True)
def fastest_variant_afterwards():
    yield
    reduce.use_variant(reduce.variants()[0])


def any_bits(dtype, ranks, count):
    size = count * getattr(torch, dtype).itemsize
    return list(
        np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (ranks, size), "u1")
    )


def folded(dtype, op, sources):
    out = np.empty_like(sources[0])
    reduce.fold(dtype, op, out, sources)
    return out


def numbers(dtype, data):
    """Narrow floats as float32, and complex numbers as their parts."""
    dtype = COMPLEX.get(dtype, dtype)
    if dtype in NARROW + FLOAT8:
        return torch.from_numpy(data).view(getattr(torch, dtype)).float().numpy()
    return data.view(dtype)


def expected(dtype, op, sources):
    def multiply_complex(a, b):
        parts = a[::2] * b[::2] - a[1::2] * b[1::2], a[::2] * b[1::2] + a[1::2] * b[::2]
        return np.stack(parts, 1).ravel()

    combine = multiply_complex if dtype in COMPLEX and op == "prod" else OPS[op]
    with np.errstate(all="ignore"):
        total = functools.reduce(combine, [numbers(dtype, source) for source in sources])
        total = total / total.dtype.type(len(sources)) if op == "avg" else total
    if (stored := COMPLEX.get(dtype, dtype)) not in NARROW + FLOAT8:
        return total
    rounded = torch.from_numpy(total).to(getattr(torch, stored)).float().numpy()
    # Some releases of torch saturate, which would hide an overflow.
    return np.where(abs(total) > 464, np.nan, rounded) if dtype == "float8_e4m3fn" else rounded


def test_what_makes_no_sense_has_no_kernel():
    refused = {(dtype, op) for dtype in DTYPES for op in OPS} - set(CASES)
    averages = {(dtype, "avg") for dtype in ["bool", *INTEGERS]}
    assert refused == averages | {(dtype, op) for dtype in COMPLEX for op in ("min", "max")}
    assert not reduce.supports(">f4", "sum")
    assert not reduce.supports("float32", "xor")


@pytest.mark.parametrize("ranks", [2, 5])
def test_every_variant_gives_the_same_bits_and_the_right_values(ranks):
    for dtype, op in CASES:
        sources, results = any_bits(dtype, ranks, 20_011), []
        for variant in reduce.variants():
            reduce.use_variant(variant)
            results.append(folded(dtype, op, sources))
        assert len({result.tobytes() for result in results}) == 1, (dtype, op)
        got, want = numbers(dtype, results[0]), expected(dtype, op, sources)
        assert np.array_equal(got, want, equal_nan=True), (dtype, op)


@pytest.mark.parametrize("dtype", NARROW + FLOAT8)
def test_every_narrow_float_survives_its_widening(dtype):
    every = np.arange(1 << 16, dtype="u2").view("u1")
    for variant in reduce.variants():
        reduce.use_variant(variant)
        got = numbers(dtype, folded(dtype, "max", [every, every]))
        assert np.array_equal(got, numbers(dtype, every), equal_nan=True)


def test_the_gpus_arithmetic_gives_the_same_values():
    for dtype, op in CASES:
        sources = any_bits(dtype, 3, 3001)
        out = torch.empty(len(sources[0]), dtype=torch.uint8)
        fold_by_torch(dtype, op, out, [torch.from_numpy(source.copy()) for source in sources])
        got, want = numbers(dtype, out.numpy()), numbers(dtype, folded(dtype, op, sources))
        assert np.array_equal(got, want, equal_nan=True), (dtype, op)


@given(
    st.sampled_from(CASES), st.integers(1, 4), st.integers(0, 5000), st.integers(0, 9), st.data()
)
def test_checksums_in_place_and_unaligned(case, ranks, count, shift, data):
    sources = any_bits(case[0], ranks, count)
    want = folded(*case, sources)
    shifted = [np.concatenate([np.zeros(shift, "u1"), source])[shift:] for source in sources]
    out = data.draw(st.sampled_from([*shifted, np.empty_like(want)]))
    checked = data.draw(st.lists(st.integers(0, ranks), unique=True))
    crcs = reduce.fold(*case, out, shifted, checked)
    assert out.tobytes() == want.tobytes()
    assert crcs == [crc32c.extend([*sources, want][index]) for index in checked]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_sum_has_the_same_bits_whichever_operands_are_checked(dtype):
    sources = any_bits(dtype, 3, 20_011)
    want = folded(dtype, "avg", sources)
    for checked in ([0], [1], [2], [0, 2], [0, 1, 2, 3]):
        operands = [source.copy() for source in sources]
        crcs = reduce.fold(dtype, "avg", operands[1], operands, checked)
        assert operands[1].tobytes() == want.tobytes()
        assert crcs == [crc32c.extend([*sources, want][index]) for index in checked]


def test_flushing_subnormals_on_one_rank_changes_nothing():
    tiny = np.full(100, 3, "u4").view("u1")
    torch.set_flush_denormal(True)
    try:
        total = folded("float32", "sum", [tiny, tiny])
        still_flushing = float(torch.tensor(1e-30) * 1e-10) == 0
    finally:
        torch.set_flush_denormal(False)
    assert total.view("u4").tolist() == [6] * 100
    assert still_flushing


def test_bad_buffers_are_refused():
    data = np.zeros(16, "u1")
    for out, sources in [
        (data, []),
        (data[:6], [data[:6]]),
        (data, [data[:8]]),
        (data[4:], [data[:12]]),
    ]:
        with pytest.raises(ValueError, match=r"nothing whole|differ in size|overlap"):
            reduce.fold("float32", "sum", out, sources)


@given(st.lists(st.integers(0, 6), max_size=4), st.integers(1, 100))
def test_blocks_tile_an_array_in_order(shape, limit):
    values = np.arange(int(np.prod(shape)), dtype="u2").reshape(shape)
    blocks = list(blocks_of(values.shape, 2, limit))
    assert b"".join(values[block.slices].tobytes() for block in blocks) == values.tobytes()
    for block in blocks:
        assert values[block.slices].tobytes() == values.tobytes()[block.start : block.stop]
        assert block.size <= max(limit, 2)
    if shape:
        fewer = list(blocks_of((shape[0] // 2, *shape[1:]), 2, limit))
        assert len(fewer) <= len(blocks)
        assert all(a.size <= b.size for a, b in zip(fewer, blocks, strict=False))
