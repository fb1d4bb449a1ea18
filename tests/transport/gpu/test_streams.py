"""Streams, devices and deadlines. Each body runs on the stand-ins, and on GPUs where there are."""

import contextlib
import gc
import signal
import sys
import threading
import weakref
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch

import commcheck
from commcheck import (
    MismatchError,
    MissingRankError,
    RankError,
    safe_all_gather,
    safe_barrier,
    safe_broadcast,
    safe_gather,
)
from commcheck._base import hooks
from commcheck._base.log import logger
from commcheck._torch import cuda
from settings import CPU_OVER_NCCL, CUDA_OVER_GLOO, NCCL, NCCL_PAIR, Setting, on, with_stand_ins
from transport.gpu.helpers import ALONE, SPAN, hang, keep_busy, shorten_spans
from waiting import wait_for

EITHER_BACKEND = (NCCL_PAIR, *with_stand_ins(NCCL, CUDA_OVER_GLOO))
PAIR = with_stand_ins(NCCL_PAIR)


def filled(value, count=3 * SPAN):
    return torch.full((count,), value, dtype=torch.uint8, device="cuda")


def gpu_code_forbidden():
    return mock.patch.dict(
        sys.modules, {"commcheck._transport.gpu": None, "commcheck._buffers.cuda": None}
    )


@on(*EITHER_BACKEND)
def test_a_call_follows_the_current_stream_and_leaves_nothing_queued(rank, setting):
    shorten_spans()
    mine, produced = filled(99), filled(rank)
    safe_broadcast(filled(0))
    # Only the last rank is slow enough to cost the further round.
    for delay in (0.0, 0.2 * (rank == setting.size - 1)):
        mine.fill_(99)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_busy(delay)
            mine.copy_(produced)
            gathered = safe_all_gather(mine)
            keep_busy(delay)
            mine[::2].copy_(produced[::2])
            safe_broadcast(mine[::2], 1)
        # Read on the default stream, which does not wait for the other.
        assert [tensor.unique().tolist() for tensor in gathered] == [
            [sender] for sender in range(setting.size)
        ]
        assert (mine[::2] == 1).all() and (mine[1::2] == rank).all()


@on(NCCL_PAIR, CUDA_OVER_GLOO, *with_stand_ins(NCCL))
def test_a_hung_gpu_is_blamed_on_its_rank_by_the_deadline(rank, setting):
    mine = filled(rank)
    safe_broadcast(mine)
    if rank == 1:
        hang(setting)
    # A mismatch does not wait for the GPU.
    with pytest.raises(MismatchError):
        safe_broadcast(mine, tag=rank)
    with pytest.raises(MissingRankError) as caught:
        safe_broadcast(mine, timeout=1)
    assert caught.value.ranks == (1,)
    assert "the GPU, not Python, is stuck in work queued before this call" in str(caught.value)


@on(*PAIR)
def test_calls_that_read_tensors_themselves_do_not_hang_with_the_gpu(rank, setting):
    mine = filled(rank, 8) if rank == 1 else None
    commcheck.safe_barrier()
    if rank == 1:
        hang(setting)
    # A stand-in tensor is a subclass, which is pickled as a CPU tensor.
    for call in [commcheck.assert_same] + [commcheck.safe_all_gather_object] * (
        not setting.stand_in
    ):
        with pytest.raises(commcheck.RankError, match="GPU is stuck, not Python") as caught:
            call({"weights": mine}, timeout=2 if rank == 1 else 30)
        assert caught.value.ranks == (1,)


@on(*PAIR)
def test_ctrl_c_ends_the_wait_for_a_hung_gpu(rank, setting):
    mine = filled(rank)
    safe_broadcast(mine)
    if rank == 0:
        with pytest.raises(MissingRankError, match=r"(?s)rank 1.*KeyboardInterrupt"):
            safe_broadcast(mine)
        return
    hang(setting)
    hooks.while_waiting.append(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        safe_broadcast(mine)
    assert not torch.cuda.current_stream().query()


@on(*with_stand_ins(Setting("nccl-apart", 2, 2, "nccl", "cuda")))
def test_refusals_reach_every_rank_and_leave_the_group_usable(rank, setting):
    mine = filled(rank, 8)
    huge = mine[:1].expand(2**60)

    def expect(kind, pattern, call):
        with pytest.raises(kind, match=f"(?s){pattern}") as caught:
            call()
        assert (caught.value.ranks, caught.value.group_usable) == ((1,), True)

    def while_capturing(data):
        if rank == 0:
            return safe_broadcast(data)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            return safe_broadcast(data)

    def behind_slow_work():
        keep_busy(0.2 * rank)
        return safe_gather(huge if rank else mine, 1, ragged=True)

    for data in (mine, torch.zeros(100_000)):
        expect(RankError, "CUDA graph capture", lambda data=data: while_capturing(data))
    either = mine.cpu() if rank else mine
    expect(MismatchError, "the device\n", lambda: safe_gather(either))
    expect(MismatchError, "the device\n", lambda: safe_gather(either, ragged=True))
    expect(MismatchError, "device=cuda", lambda: safe_broadcast(mine if rank else mine.cpu()))
    expect(RankError, "share memory", lambda: safe_broadcast(mine[:1].expand(8)))
    expect(RankError, "alloc", lambda: safe_gather(huge if rank else mine, 1, ragged=True))
    expect(RankError, "alloc", behind_slow_work)
    assert safe_broadcast(mine, 1).tolist() == [1] * 8


@on(*with_stand_ins(CPU_OVER_NCCL))
def test_barriers_and_small_data_touch_no_gpu(rank, setting):
    with gpu_code_forbidden():
        safe_barrier()
        assert commcheck.safe_broadcast_str("x" * 4000 if rank == 0 else None) == "x" * 4000
        assert commcheck.safe_all_gather_object({"rank": rank})[1] == {"rank": 1}
        assert safe_all_gather(torch.full((9,), rank))[1].tolist() == [1] * 9
        with pytest.raises(RankError, match=r"_transport\.gpu"):
            safe_broadcast(torch.ones(100_000))


@on(*with_stand_ins(Setting("both-backends", 2, 2, "cpu:gloo,cuda:nccl", "cuda")))
def test_cpu_data_avoids_the_gpu_when_the_group_has_gloo_too(rank, setting):
    assert safe_broadcast(filled(rank), 1).unique().tolist() == [1]
    with gpu_code_forbidden():
        assert safe_broadcast(torch.full((100_000,), rank), 1).unique().tolist() == [1]


@on(*EITHER_BACKEND)
def test_work_stays_on_the_arrays_own_gpu(rank, setting):
    shorten_spans()
    own, mine = torch.cuda.current_device(), filled(rank)
    outcome = []
    # A new thread's current device is GPU 0.
    thread = threading.Thread(target=lambda: outcome.extend(safe_all_gather(mine[::2])))
    thread.start()
    thread.join()
    assert [(t.get_device(), int(t[-1])) for t in outcome] == [
        (own, r) for r in range(setting.size)
    ]
    assert cuda.devices_in_use() == [own]


@on(*with_stand_ins(NCCL, CUDA_OVER_GLOO))
def test_a_rank_without_the_cuda_module_warns_once_and_agrees_with_the_others(rank, setting):
    shorten_spans()
    if rank == 1:
        sys.modules["commcheck._native_cuda"] = None
    logger.addHandler(log := BufferingHandler(100))
    gathered = safe_all_gather(filled(rank, 100_001 * (rank + 1)), ragged=True)
    assert safe_broadcast(filled(rank), 1).unique().tolist() == [1]
    assert [t.unique().tolist() for t in gathered] == [[r] for r in range(setting.size)]
    assert sum("COMMCHECK_CUDA=ON" in each.getMessage() for each in log.buffer) == (rank == 1)


@on(*with_stand_ins(ALONE))
def test_a_group_of_one(rank, setting):
    mine = torch.arange(6, device="cuda").view(2, 3).T
    assert safe_broadcast(mine) is mine
    for (copy,) in safe_gather(mine), safe_all_gather(mine, ragged=True):
        assert torch.equal(copy, mine) and copy.data_ptr() != mine.data_ptr()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        keep_busy(0.2)
        safe_all_gather(mine)
    assert stream.query()


@on(*with_stand_ins(NCCL, CUDA_OVER_GLOO))
def test_no_array_waits_for_the_garbage_collector(rank, setting):
    gc.disable()
    safe_broadcast(filled(rank))
    for rows in (8, 2**50):  # The second runs out of memory, after which users free and retry.
        mine = filled(rank, 1).expand(rows)
        held = [weakref.ref(mine)]
        with contextlib.suppress(RankError):
            held += map(weakref.ref, safe_all_gather(mine))
        del mine
        wait_for(lambda held=held: all(reference() is None for reference in held))
