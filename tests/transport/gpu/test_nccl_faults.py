import logging
import os
import signal
import threading
from logging.handlers import BufferingHandler
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from commcheck import CorruptionError, MissingRankError, RankError, safe_all_gather, safe_broadcast
from commcheck._transport.gpu.nccl import NcclTransport
from settings import CPU_OVER_NCCL, NCCL_PAIR, on, with_stand_ins
from transport.gpu.helpers import SPAN, shorten_spans
from transport.gpu.stand_in import nccl

PAIR = NCCL_PAIR.without_gpu()


def warmed_up(rank, setting):
    mine = torch.full((SPAN,), float(rank), device=setting.device)
    safe_all_gather(mine)
    return mine


@on(*with_stand_ins(NCCL_PAIR))
def test_a_stray_collective_never_passes_for_the_payload(rank, setting):
    mine = warmed_up(rank, setting)
    stray = torch.full((mine.nbytes,), 7, dtype=torch.uint8, device="cuda")
    if rank == 0:
        dist.broadcast(stray, 0, async_op=True)
    # Which one depends on whether the sender's last collective ends without a partner.
    with pytest.raises((CorruptionError, MissingRankError), match="NCCL") as caught:
        safe_broadcast(mine, timeout=1)
    assert 0 in caught.value.ranks
    if rank == 1:
        dist.broadcast(stray, 0)
    torch.cuda.synchronize()


@on(PAIR)
def test_collectives_that_swap_places_are_corruption(rank, setting):
    mine, backend = warmed_up(rank, setting), nccl.backend_of()
    stray = torch.full((mine.nbytes,), 7, dtype=torch.uint8, device="cuda")

    def launch_stray():
        backend.after_launch = lambda: None
        return dist.broadcast(stray, 0, async_op=True)

    if rank == 0:
        launch_stray()
    else:
        backend.after_launch = lambda: launch_stray().wait()
    with pytest.raises(CorruptionError, match="a stray plain collective"):
        safe_broadcast(mine)


@on(PAIR, CPU_OVER_NCCL.without_gpu())
def test_garbage_left_by_an_abort_is_not_returned(rank, setting):
    mine, backend = warmed_up(rank, setting), nccl.backend_of()
    backend.after_launch = lambda: setattr(backend, "aborted", True)
    with pytest.raises(CorruptionError, match="aborted communicator"):
        safe_broadcast(mine, 1)
    with pytest.raises(MissingRankError, match="NCCL communicator was aborted"):
        safe_broadcast(mine, 1)


@on(PAIR, CPU_OVER_NCCL.without_gpu())
def test_no_memory_for_torchs_own_buffer_strands_no_rank(rank, setting):
    mine, empty = warmed_up(rank, setting), torch.empty

    def no_larger_than_a_result(*arguments, **options):
        tensor = empty(*arguments, **options)
        if rank == 1 and tensor.is_cuda and tensor.nbytes > 1.5 * mine.nbytes:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return tensor

    launched = len(nccl.backend_of().launches)
    with (
        mock.patch("torch.empty", no_larger_than_a_result),
        pytest.raises(RankError, match="out of memory") as caught,
    ):
        safe_all_gather(mine, timeout=10)
    assert caught.value.ranks == (1,) and len(nccl.backend_of().launches) == launched
    assert [int(part[0]) for part in safe_all_gather(mine)] == list(range(setting.size))


@on(PAIR)
def test_a_launch_that_blocks_is_abandoned_and_launches_no_more(rank, setting):
    shorten_spans()
    mine, backend, released = warmed_up(rank, setting), nccl.backend_of(), threading.Event()
    launched = len(backend.launches)
    move, ended = NcclTransport._move, threading.Event()

    def move_and_tell(transport):
        try:
            return move(transport)
        finally:
            ended.set()

    NcclTransport._move = move_and_tell
    if rank == 0:
        backend.before_launch = released.wait
    with pytest.raises(MissingRankError) as caught:
        safe_broadcast(mine, timeout=1)
    assert "rank 0  waiting for CUDA or NCCL on GPU 0 (a call has not returned)" in str(
        caught.value
    )
    assert "GPU 1 (the GPU, not Python, is stuck in an NCCL broadcast)" in str(caught.value)
    released.set()
    assert ended.wait(60)
    assert rank == 1 or len(backend.launches) <= launched + 1


@on(PAIR, CPU_OVER_NCCL.without_gpu(), may_die=[1])
def test_a_rank_that_dies_in_the_transfer_is_named(rank, setting):
    mine = warmed_up(rank, setting)
    if rank == 1:
        nccl.backend_of().before_launch = lambda: os.kill(os.getpid(), signal.SIGKILL)
    logging.getLogger("commcheck").addHandler(log := BufferingHandler(100))
    with pytest.raises(MissingRankError, match="killed") as caught:
        safe_all_gather(mine, timeout=2)
    assert caught.value.ranks == (1,)
    # The traceback never appears if a `finally` then blocks in destroy_process_group.
    assert log.buffer[-1].getMessage().endswith(f"may block: MissingRankError: {caught.value}")
