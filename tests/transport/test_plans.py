"""Plans whose senders have other bytes for each receiver, which no public call uses yet."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commcheck import CorruptionError
from commcheck._buffers.arrays import array_of
from commcheck._buffers.host_buffer import HostBuffer
from commcheck._comm import Call
from commcheck._transport import plan_broadcast, plan_gather, transfer
from commcheck._transport.plan import plan_all_to_all, plan_scatter
from commcheck.testing._transports import damaged_transports
from settings import CPU_OVER_NCCL, CUDA_OVER_GLOO, NCCL, ROUTES, on, with_stand_ins
from transport.gpu.helpers import SPAN, shorten_spans

# The last is longer than a ring in shared memory.
SIZES = [0, 1, 5000, SPAN, 3 * SPAN + 7, 17 * SPAN]


def noise(sender, receiver, size):
    return np.random.default_rng([sender, receiver]).integers(0, 256, size, np.uint8)


def exchange(rank, setting, sizes, root=None):
    """A scatter from `root`, or else an all-to-all, of `sizes[sender][receiver]` bytes."""
    everyone = range(setting.size)
    whole = np.concatenate([noise(rank, receiver, sizes[rank][receiver]) for receiver in everyone])
    array, results = array_of(torch.tensor(whole, device=setting.device)), {}
    if root is None:
        received = [row[rank] for row in sizes]
        plan = plan_all_to_all(rank, sizes[rank], received, max(map(max, sizes)))
    else:
        plan = plan_scatter(rank, root, sizes[root])

    def allocate():
        slots = {}
        for sender in set(everyone if root is None else [root]) - {rank}:
            results[sender], slots[sender] = array.empty((sizes[sender][rank],))
        return array.read(), slots

    with Call("exchange", None, None, None) as call:
        transfer(call, plan, allocate, functools.partial(call.agree, root, None, None), array.gpu)
    assert np.array_equal(array.original.cpu(), whole)
    for sender, result in results.items():
        assert np.array_equal(result.cpu(), noise(sender, rank, sizes[sender][rank])), sizes


@on(*ROUTES, *with_stand_ins(NCCL, CPU_OVER_NCCL, CUDA_OVER_GLOO))
def test_a_scatter_and_an_all_to_all_move_and_are_verified(rank, setting):
    shorten_spans()
    dice, ranks = random.Random(0), setting.size
    for root in range(ranks):
        sizes = [dice.choices(SIZES, k=ranks) for _ in range(ranks)]
        exchange(rank, setting, sizes, root)
        exchange(rank, setting, sizes)
    exchange(rank, setting, [[0] * ranks] * ranks)

    def flip(sender, data):
        if (sender, rank) == (2, 1):
            data[0] ^= 1

    def swap(sender, data):
        if sender == 2 and rank < 2:
            data[:] = noise(2, 1 - rank, len(data)).tobytes()

    sizes = [[5000] * ranks] * ranks
    for root, (damage, victims) in itertools.product([2, None], [(flip, [1]), (swap, [0, 1])]):
        where = "wrong data from rank 2 within bytes 0-4999 of 5000"
        with damaged_transports(damage), pytest.raises(CorruptionError, match=where) as caught:
            exchange(rank, setting, sizes, root)
        assert caught.value.ranks == (victims[0], 2)
        exchange(rank, setting, sizes, root)


def test_a_plan_holds_only_the_moves_of_its_own_rank():
    ranks, sizes = 16_000, (8,) * 16_000
    plans = [
        plan_broadcast(ranks, 0, 8),
        plan_gather(5, 0, sizes),
        plan_scatter(5, 0, sizes),
        plan_gather(5, None, sizes),
        plan_all_to_all(5, sizes, sizes, 8),
    ]
    assert [len(plan.moves) for plan in plans] == [1, 1, 1, ranks, 2 * (ranks - 1)]


@given(st.lists(st.binary(max_size=5), max_size=5), st.integers(0, 30), st.integers(0, 30))
def test_a_slice_of_a_buffer_may_cross_its_parts(parts, start, length):
    buffer = HostBuffer(*(np.frombuffer(part, np.uint8) for part in parts))
    assert buffer.part(start, start + length).tobytes() == b"".join(parts)[start : start + length]
