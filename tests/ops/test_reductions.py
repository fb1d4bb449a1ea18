"""safe_all_reduce and safe_reduce_scatter."""

import functools
import math
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist

import strikes
from commcheck import (
    CommCheckError,
    CorruptionError,
    MismatchError,
    MissingRankError,
    RankError,
    safe_all_reduce,
    safe_barrier,
    safe_reduce_scatter,
)
from commcheck._ops import steps
from commcheck.testing import FlippedBit
from commcheck.testing._launch import launch
from settings import CPU_OVER_NCCL, CUDA_OVER_GLOO, EVERYWHERE, NCCL, ONE_HOST, Setting, on
from verdicts import attempt, one_verdict

PAIRS = Setting("pair", 2, 1), Setting("pair-apart", 2, 2)
ALONE = Setting("alone", 1, 1)
SETTINGS = (*EVERYWHERE, *PAIRS, ALONE, CPU_OVER_NCCL.without_gpu(), CUDA_OVER_GLOO.without_gpu())
COMBINE = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


def values(rank, shape, dtype=torch.float32):
    return torch.from_numpy(np.asarray(np.random.default_rng(rank).normal(0, 50, shape))).to(dtype)


def reduced(size, shape, dtype=torch.float32, op="sum"):
    wide = torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
    total = functools.reduce(COMBINE[op], [values(r, shape, dtype).to(wide) for r in range(size)])
    return (total / size if op == "avg" else total).to(dtype)


def same(got, want):
    return (got.dtype, got.shape) == (want.dtype, want.shape) and torch.equal(got.cpu(), want)


def shorten_steps(size=400_000):
    steps._HOST_STEP = steps._NETWORK_STEP = steps._GPU_STEP = size
    steps._MESSAGE = 1


@on(*SETTINGS)
def test_results_are_those_of_a_fold_in_rank_order(rank, setting):
    shorten_steps()
    # In the record, gathered by all, by slices, and in several steps.
    cases = [
        ((), torch.float64, "avg"),
        ((0, 3), torch.float32, "sum"),
        ((2,), torch.int8, "sum"),
        ((5, 7), torch.float16, "max"),
        ((2500,), torch.int64, "prod"),
        ((7, 10_001), torch.float32, "avg"),
        ((2, 250_001), torch.bfloat16, "sum"),
    ]
    for shape, dtype, op in cases:
        want, mine = (
            reduced(setting.size, shape, dtype, op),
            values(rank, shape, dtype).to(setting.device),
        )
        if shape:
            part = safe_reduce_scatter(mine, op)
            assert same(part, want.tensor_split(setting.size)[rank])
            assert part.device == mine.device
            assert same(mine, values(rank, shape, dtype))
        assert safe_all_reduce(mine, op) is mine
        assert same(mine, want)


@on(ONE_HOST, PAIRS[1], NCCL.without_gpu())
def test_layouts_may_differ_between_ranks(rank, setting):
    shorten_steps(100_000)
    for shape in [(4, 3), (150, 80), (300, 201)]:
        want, mine = (
            reduced(setting.size, shape, torch.complex64),
            values(rank, shape, torch.complex64),
        )
        wide = torch.zeros((shape[1], 2 * shape[0]), dtype=torch.complex64, device=setting.device)
        views = [wide[:, ::2].T, mine.clone().requires_grad_(), mine.clone().conj()]
        views[0].copy_(mine)
        view = views[rank if setting.device == "cpu" else 0]
        assert same(safe_reduce_scatter(view), want.tensor_split(setting.size)[rank])
        safe_all_reduce(view)
        assert same(view.detach(), want)
        assert not wide[:, 1::2].any()


@on(ONE_HOST)
def test_numpy_and_torchs_ops(rank, setting):
    ops = dist.ReduceOp
    for op, want in [
        (ops.SUM, 9),
        (ops.AVG, 3),
        (ops(ops.PRODUCT), 24),
        (ops.MIN, 2),
        (ops.MAX, 4),
    ]:
        assert safe_all_reduce(np.full(3, rank + 2.0), op).tolist() == [want] * 3
    part = safe_reduce_scatter(np.full((2, 40_000), 2**62 + rank, "u8")[:, ::-2])
    assert (type(part), part.shape) == (np.ndarray, (int(rank < 2), 20_000))
    assert (part == 3 * 2**62 + 3).all()
    assert safe_all_reduce(np.array([rank == 1, False])).tolist() == [True, False]


@on(NCCL.without_gpu())
def test_cupy(rank, setting):
    import cupy

    shorten_steps(1000)
    mine, want = cupy.asarray(values(rank, (50, 9)).numpy()), reduced(3, (50, 9))
    assert same(torch.from_numpy(safe_reduce_scatter(mine).get()), want.tensor_split(3)[rank])
    assert same(torch.from_numpy(safe_all_reduce({"a": mine})["a"].get()), want)
    assert same(torch.from_numpy(safe_all_reduce(mine).get()), want)


@on(ONE_HOST, PAIRS[1], ALONE, NCCL.without_gpu())
def test_numbers_and_mappings(rank, setting):
    n = setting.size
    assert safe_all_reduce(10**30 + 1) == n * (10**30 + 1)
    assert safe_all_reduce(rank, "avg") == (n - 1) / 2
    assert safe_all_reduce(0.5 if rank else 0) == (n - 1) / 2
    assert safe_all_reduce(np.float32(2), "prod") == 2**n
    assert safe_all_reduce(True) == n
    assert safe_all_reduce(rank == n - 1, "max") is True
    assert math.isnan(safe_all_reduce(math.nan if rank == n - 1 else 1.0, "min"))
    assert safe_all_reduce({}) == {}
    assert safe_all_reduce(dict.fromkeys(range(2000), 1.0)) == dict.fromkeys(range(2000), n)

    shapes = {"loss": (), "empty": (0,), "a": (900,), "b": (3, 700), "large": (300_000,)}
    mine = {key: values(rank, shape).to(setting.device) for key, shape in shapes.items()}
    mine |= {"correct": 17, np.str_("top") if rank else "top": {1: np.ones(2, "i4"), 5: 1j}}
    mine = dict(reversed(mine.items())) if rank % 2 else mine
    result = safe_all_reduce(mine)
    assert list(result) == list(mine)
    for key, shape in shapes.items():
        assert same(result[key], reduced(n, shape))
        assert result[key].device == mine[key].device
        assert same(mine[key], values(rank, shape))
    assert (result["correct"], result["top"][1].tolist(), result["top"][5]) == (
        17 * n,
        [n, n],
        n * 1j,
    )


def test_what_differs_is_named():
    def body(rank):
        odd = rank == 1
        return [
            attempt(safe_all_reduce, {"loss": 1.0, "acc" if odd else "accuracy": 2}),
            attempt(safe_all_reduce, {"loss": 1.0, "counts": np.zeros(2 + odd, "i8")}),
            attempt(safe_all_reduce, np.zeros(3), "max" if odd else "sum"),
            attempt(safe_all_reduce, 1.0, "max" if odd else "sum"),
            attempt(safe_reduce_scatter, np.zeros(9000 + odd)),
            attempt(safe_all_reduce, 1.0 if odd else np.zeros(())),
        ]

    texts = [one_verdict(each, MismatchError, [1]) for each in zip(*launch(body, 3), strict=True)]
    assert "rank 1 disagrees on the keys 'acc', 'accuracy'" in texts[0]
    assert "has 'acc'; lacks 'accuracy'" in texts[0]
    assert "has 'counts' (int64 of shape (3,))" in texts[1]
    assert "loss" not in texts[0] + texts[1]
    for text, subject in zip(texts[2:], ["op", "op", "shape", "dtype"], strict=True):
        assert f"disagrees on the {subject}" in text


@on(PAIRS[0])
def test_bad_input_on_one_rank_is_refused_on_all(rank, setting):
    cases = [
        (
            safe_all_reduce,
            torch.ones(2, dtype=torch.int32),
            "avg",
            "no sense for values of dtype int32",
        ),
        (safe_all_reduce, np.ones(2, "c8"), "max", "no order"),
        (safe_all_reduce, 1j, "min", "no order"),
        (safe_all_reduce, np.array(["a"]), "sum", "cannot be reduced"),
        (safe_all_reduce, np.ones(2, ">f4"), "sum", "cannot be reduced"),
        (safe_all_reduce, np.ones(2), "mean", "not 'mean'"),
        (safe_all_reduce, np.ones(2), dist.ReduceOp.BXOR, "not ReduceOp.BXOR"),
        (safe_all_reduce, np.ones(2), None, "a string or a ReduceOp"),
        (safe_all_reduce, [1, 2], "sum", "not list"),
        (safe_all_reduce, {"name": "x"}, "sum", "'name': expected"),
        (safe_all_reduce, np.broadcast_to(1.0, 5), "sum", "read-only"),
        (safe_all_reduce, torch.ones(1).expand(9_000_000), "sum", "share memory"),
        (safe_reduce_scatter, np.ones(()), "sum", "at least one dimension"),
    ]
    for call, value, op, text in cases:
        with pytest.raises(RankError, match=text):
            call(value, op) if rank else call(np.ones(2))
    assert safe_all_reduce(1) == 2


@pytest.mark.parametrize(
    ("size", "hosts", "count", "after"),
    [
        (2, 1, 3, 0),
        (2, 2, 1 << 20, 0),
        (3, 1, 1 << 20, 0),
        (3, 2, 1 << 20, 2 << 20),
        (2, 2, 5 << 18, 3 << 20),
    ],
)
def test_a_flipped_bit_names_its_link_and_leaves_the_input_for_a_retry(size, hosts, count, after):
    def body(rank):
        mine = values(rank, count)
        outcomes = attempt(safe_all_reduce, mine)
        assert same(mine, values(rank, count))
        assert same(safe_all_reduce(mine), reduced(size, count))
        return outcomes

    results = launch(body, size, hosts=hosts, faults=[FlippedBit(1, sender=0, after=after)])
    text = one_verdict(results, CorruptionError, [0, 1])
    assert "bytes from rank 0 changed on their way to rank 1" in text
    assert ("slice of the result" in text) == bool(after)


@pytest.mark.parametrize(("size", "hosts"), [(2, 2), (3, 1)])
def test_an_error_says_when_the_input_is_lost(size, hosts):
    def body(rank):
        shorten_steps(4 << 20)
        outcome = attempt(safe_all_reduce, np.ones(3 << 20, "f4"))
        assert not outcome.error.group_usable
        with pytest.raises(CommCheckError, match="no more checked calls"):
            safe_barrier()
        return outcome

    results = launch(body, size, hosts=hosts, faults=[FlippedBit(1, sender=0, after=5 << 20)])
    assert "The input is lost" in one_verdict(results, CorruptionError, [0, 1])


@pytest.mark.parametrize("count", [1 << 20, 3 << 20])
def test_a_rank_dies_in_the_second_transfer(count):
    def body(rank):
        shorten_steps(4 << 20)
        mine = np.ones(count, "f4")
        safe_barrier()
        if rank == 2:
            strikes.in_transfer(lambda: strikes.in_transfer(lambda: strikes.strike(strikes.KILL)))
        outcome = attempt(safe_all_reduce, mine)
        assert "input is lost" in str(outcome.error) or (mine == 1).all()
        return outcome

    text = one_verdict(
        launch(body, 3, hosts=2, may_die=[2], timings=strikes.UNHURRIED), MissingRankError, [2]
    )
    assert ("input is lost" in text) == (count > 1 << 20)


def test_flipped_bits_in_the_other_reductions():
    def body(rank):
        first = attempt(safe_reduce_scatter, np.ones(6))
        assert safe_reduce_scatter(np.ones(6)).tolist() == [3, 3]
        return first, attempt(safe_all_reduce, {"loss": 1.0})

    faults = [FlippedBit(2, sender=1), FlippedBit(2, sender=1, call=3)]
    for results in zip(*launch(body, 3, faults=faults), strict=True):
        one_verdict(results, CorruptionError, [1, 2])


@on(ONE_HOST, PAIRS[1])
def test_memory_beside_the_result_is_bounded(rank, setting):
    shorten_steps(1 << 20)
    strided = np.ones((2000, 2000), "f4").T
    safe_barrier()
    tracemalloc.start()
    safe_all_reduce(strided)
    part = safe_reduce_scatter(strided)
    assert tracemalloc.get_traced_memory()[1] < part.nbytes + (4 << 20)
    assert (part == setting.size**2).all()
