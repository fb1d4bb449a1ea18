import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from commcheck import (
    CorruptionError,
    RankError,
    checksum,
    safe_all_gather,
    safe_broadcast,
    safe_gather,
)
from commcheck.testing import FlippedBit
from settings import CUDA_OVER_GLOO, NCCL, NCCL_PAIR, on, with_stand_ins
from transport.gpu.helpers import ALONE, SPAN, shorten_spans

EITHER_BACKEND = (NCCL_PAIR, *with_stand_ins(NCCL, CUDA_OVER_GLOO))


def load_cupy():
    cupy = sys.modules.get("cupy") or pytest.importorskip("cupy")
    cupy.cuda.Device(torch.cuda.current_device()).use()
    return cupy


def values_of(sender, rows=SPAN // 2):
    return np.arange(2 * rows, dtype=np.int32).reshape(rows, 2) + sender


@on(*EITHER_BACKEND)
def test_cupy_arrays_on_each_kind_of_stream(rank, setting):
    shorten_spans()
    cupy, ranks = load_cupy(), range(setting.size)
    for stream in cupy.cuda.Stream.null, cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream.ptds:
        stream.use()
        mine = cupy.asarray(values_of(rank))
        assert safe_broadcast(column := mine[:, 1], 1) is column
        assert np.array_equal(mine.get(), values_of(rank) + np.array([0, 1 - rank]))
        assert np.array_equal(safe_broadcast(cupy.asarray(values_of(rank))).get(), values_of(0))

        mine = cupy.asarray(values_of(rank, 20_000 * rank))[::-1]
        for results in safe_all_gather(mine, ragged=True), safe_gather(mine, 1, ragged=True):
            for sender, got in zip(ranks, results, strict=True) if results else ():
                assert type(got) is cupy.ndarray and got.device.id == mine.device.id
                assert np.array_equal(got.get(), values_of(sender, 20_000 * sender)[::-1])
        assert cupy.cuda.get_current_stream() is stream


@on(*EITHER_BACKEND, faults=[FlippedBit(1)])
def test_ranks_may_mix_cupy_and_torch(rank, setting):
    cupy, values = load_cupy(), values_of(rank)
    mine = cupy.asarray(values) if rank == 1 else torch.tensor(values, device="cuda")
    with pytest.raises(CorruptionError, match="to rank 1"):
        safe_broadcast(mine)
    safe_broadcast(mine)
    assert np.array_equal(mine.get() if rank == 1 else mine.cpu(), values_of(0))
    with pytest.raises(RankError, match="expected a tensor or an array, not list"):
        safe_broadcast([] if rank == 1 else mine)


@on(*with_stand_ins(ALONE))
def test_a_new_thread_can_still_launch_kernels_after_a_checksum(rank, setting):
    cupy, values = load_cupy(), values_of(rank)
    column = cupy.asarray(values)[:, 1]

    def on_a_new_thread():
        return checksum(column), cupy.ascontiguousarray(column).get().tolist()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(on_a_new_thread).result()
    assert outcome == (checksum(values[:, 1]), values[:, 1].tolist())
