"""The bound on a signed sum: no healthy reduction passes it, and damage does."""

import random

import pytest
import torch

from commcheck._guard.data.verdict import _meets
from guard.data.simulation import chain, check, flip, tree, wide

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
CALLS = ["all_reduce", "reduce", "reduce_scatter_tensor"]


def normal(count):
    return torch.randn(count, dtype=torch.float64)


def cancelling(ranks, count, info):
    large = normal(count) * 100
    return [large * (-1) ** rank + normal(count) * 1e-3 for rank in range(ranks)]


def each_rank(make):
    return lambda ranks, count, info: [make(count, info) for _ in range(ranks)]


def lost_in_the_first(ranks, count, info):
    """Each addition loses as much as it can, and all in one direction."""
    return [
        torch.full((count,), info.eps * 0.499 if rank else 1.0, dtype=torch.float64)
        for rank in range(ranks)
    ]


DATA = {
    "normal": each_rank(lambda n, info: normal(n)),
    "constant": each_rank(lambda n, info: normal(1).repeat(n)),
    "zeros": each_rank(lambda n, info: normal(n) * 0),
    "heavy tails": each_rank(lambda n, info: normal(n) * (4 * normal(n)).exp()),
    "subnormal": each_rank(lambda n, info: normal(n) * info.tiny / 4),
    "squares underflow": each_rank(lambda n, info: normal(n) * info.tiny**0.6),
    "overflow": each_rank(lambda n, info: normal(n).clamp(-1, 1) * info.max),
    "not finite": each_rank(lambda n, info: normal(n) / normal(n).round() * normal(n).round()),
    "cancellation": cancelling,
    "worst rounding": lost_in_the_first,
}


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_flush_denormal(False)
    torch.set_num_threads(threads)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_no_healthy_sum_is_wrong(dtype, data):
    draw = random.Random(f"{dtype}{data}")
    for ranks in (2, 2, 2, 3, 3, 5, 8, 64):
        count = ranks * draw.choice([1, 7, 9000 // ranks])
        parts = [each.to(dtype) for each in DATA[data](ranks, count, torch.finfo(dtype))]
        add, call = draw.choice([chain, tree, wide]), draw.choice(CALLS)
        reduction, factors = draw.choice(["SUM", "AVG", "PREMUL_SUM"]), None
        torch.set_flush_denormal(draw.random() < 0.3)
        if reduction == "SUM":
            result = add(parts)
        elif reduction == "AVG" and draw.random() < 0.5:
            result = add(parts) / ranks
        else:
            scales = [draw.choice([1e-7, 1 / 3, -0.7, 300.1]) for _ in parts]
            factors = scales if reduction == "PREMUL_SUM" else [1 / ranks] * ranks
            result = add(
                [x * torch.tensor(f, dtype=dtype) for x, f in zip(parts, factors, strict=True)]
            )
        torch.set_flush_denormal(draw.random() < 0.3)
        suspected, message = check(parts, result, draw.getrandbits(64), call, reduction, factors)
        assert message is None, (ranks, count, add, call, reduction)
        assert not suspected or not result.isfinite().all(), (ranks, count, add, call, reduction)
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_sums_wrap_and_every_bit_counts(dtype, call):
    info = torch.iinfo(dtype)
    parts = [torch.randint(info.min, info.max, (4200,), dtype=dtype) for _ in range(3)]
    assert check(parts, chain(parts), 7, call) == (False, None)
    for bit in range(info.bits):
        flip(result := chain(parts), 4100, bit)
        suspected, message = check(parts, result, 7 + bit, call)
        assert suspected and "elements 4096-4199 of 4200" in message


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("reduction", ["SUM", "AVG", "PREMUL_SUM"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_large_error_is_found_and_located(dtype, reduction, call):
    parts = [torch.randn(20_000).to(dtype) for _ in range(4)]
    result = chain(parts) / (1 if reduction == "SUM" else 4)
    result[9000] += 1000 if dtype.itemsize == 2 else 0.01
    suspected, message = check(parts, result, 1, call, reduction, [0.25] * 4)
    assert suspected and "the sum is corrupted in elements 8192-12287 of 20000" in message


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_small_inputs_have_a_finite_sum(dtype, value):
    parts = [torch.ones(100, dtype=dtype)] * 2
    (result := chain(parts))[5] = value
    suspected, message = check(parts, result, 1)
    assert suspected and "too small to overflow" in message


def test_large_values_do_not_hide_an_error_among_small_ones():
    parts = [torch.cat([torch.randn(8192) * 1e6, torch.randn(8192) * 1e-3]) for _ in range(2)]
    (result := chain(parts))[-1] += 1e-5
    suspected, message = check(parts, result, 1)
    assert suspected and "elements 12288-16383" in message


@pytest.mark.parametrize(
    ("dtype", "reduction"),
    [(torch.float32, name) for name in ("MIN", "MAX", "PRODUCT", "PREMUL_SUM", "")]
    + [(torch.int32, "AVG"), (torch.bool, "SUM")],
)
def test_what_is_no_known_sum_is_not_judged(dtype, reduction):
    ones = torch.ones(10, dtype=dtype)
    assert check([ones, ones], ones, 1, reduction=reduction) == (False, None)


def test_a_range_meets_the_parts_of_every_shard():
    for start in range(30):
        for stop in range(start + 1, 30):
            assert _meets(start, stop, 2, 5, 10) == any(2 <= i % 10 < 5 for i in range(start, stop))
            assert _meets(start, stop, 2, 5, 0) == (start < 5 and stop > 2)
