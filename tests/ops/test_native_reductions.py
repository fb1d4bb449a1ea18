"""The all-reduce in stages on one host, against the general route."""

import contextlib
import random
import signal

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
)
from commcheck._base import hooks
from commcheck._comm import Call
from commcheck._ops import ordinary_calls
from commcheck._ops.folding import Reduction
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict
from waiting import wait_for

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64]
# In bytes: on both sides of a record, a stage and the ring.
SIZES = [8, 4096, 4104, 65536, 65544, 200_008, (1 << 20) + 65544]


def meet():
    hooks.before_call.clear()  # an inherited guard's
    safe_barrier()


def bits(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("size", [2, 3])
def test_the_bits_are_those_of_the_general_route(size):
    def body(rank):
        meet()
        torch.manual_seed(rank)
        shared, own = random.Random(0), random.Random(rank + 1)
        for turn in range(42):
            dtype, ops = shared.choice(DTYPES), ["sum", "prod", "min", "max", dist.ReduceOp.SUM]
            op = shared.choice(ops + ["avg"] * dtype.is_floating_point)
            values = (torch.randn(SIZES[turn % len(SIZES)] // dtype.itemsize) * 30).to(dtype)
            with ordinary_calls():
                expected = safe_all_reduce(values.clone(), op)
            with own.choice([contextlib.nullcontext, ordinary_calls])():
                assert torch.equal(bits(safe_all_reduce(values.clone(), op)), bits(expected))
            with pytest.MonkeyPatch.context() as patch:
                patch.delattr(Reduction, "__init__")
                assert safe_all_reduce(values, op) is values
            assert torch.equal(bits(values), bits(expected))

    launch(body, size)


@pytest.mark.ranks(2)
def test_refusals_leave_the_input_alone(rank):
    meet()
    for count in (4, 2 << 20):
        data = np.ones(count, np.int32)
        safe_all_reduce(data.copy(), "max")
        with pytest.raises(MismatchError, match="disagrees on the op"):
            safe_all_reduce(data, "max" if rank else "sum")
        for op in ("avg", "mean", None):
            with pytest.raises(RankError, match="failed on rank 1"):
                safe_all_reduce(data, op if rank else "sum")
        with pytest.raises(RankError, match="read-only"):
            safe_all_reduce(np.frombuffer(bytes(data), np.int32) if rank else data)
        assert (data == 1).all()


@pytest.mark.parametrize("size", [4 << 20, (4 << 20) + 1])
def test_damage_names_its_link_and_what_is_left_of_the_input(size):
    def body(rank):
        meet()
        data = np.ones(size, np.uint8)
        if rank == 0:
            data[60_000:60_006] = list(b"needle")  # in the last rank's piece of the first stage
        elif rank == 2:
            (segment,) = strikes.segments()
            wait_for(lambda: b"needle" in bytes(segment))
            segment[bytes(segment).find(b"needle")] ^= 1
        before = data.copy()
        outcome = attempt(safe_all_reduce, data)
        if size <= 4 << 20:
            assert np.array_equal(data, before)
            assert (safe_all_reduce(data)[:60_000] == 3).all()
        else:
            with pytest.raises(CommCheckError, match="no more checked calls"):
                safe_barrier()
        return outcome

    text = one_verdict(launch(body, 3), CorruptionError, [0, 2])
    assert f"from rank 0 within bytes 0-65535 of {size}" in text
    assert ("The input is lost" in text) == (size > 4 << 20)


def test_ctrl_c_amid_the_stages_loses_the_input_on_all_ranks():
    def body(rank):
        meet()
        data = np.zeros(128 << 20, np.uint8)  # far more than a native call does alone
        if rank == 0:
            return attempt(safe_all_reduce, data)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Call.move = lambda *_: signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            safe_all_reduce(data)

    error = launch(body, 2, timings=strikes.UNHURRIED)[0].error
    assert type(error) is MissingRankError
    assert "KeyboardInterrupt" in str(error) and "The input is lost" in str(error)
