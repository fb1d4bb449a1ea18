"""safe_scatter and safe_all_to_all."""

import tracemalloc

import numpy as np
import pytest
import torch

from commcheck import (
    CorruptionError,
    MismatchError,
    RankError,
    safe_all_to_all,
    safe_barrier,
    safe_scatter,
)
from commcheck._comm.registry import communicator_of
from commcheck.testing import FlippedBit
from commcheck.testing._launch import launch
from ops.test_reductions import PAIRS, SETTINGS, same, shorten_steps, values
from settings import NCCL, ONE_HOST, on
from verdicts import attempt, one_verdict


@on(*SETTINGS)
def test_parts_of_any_length_arrive(rank, setting):
    shorten_steps(80_000)
    everyone, root = range(setting.size), setting.size - 1
    for scale in (0, 1, 2500):

        def part(sender, receiver, scale=scale):
            rows = scale * ((sender + 2 * receiver) % 4)
            return values(10 * sender + receiver, (3, rows), torch.bfloat16).T

        parts = [part(rank, receiver).to(setting.device) for receiver in everyone]
        got = safe_scatter(parts if rank == root else None, root)
        assert same(got, part(root, rank))
        assert got.device == parts[0].device
        for sender, each in zip(everyone, safe_all_to_all(parts), strict=True):
            assert same(each, part(sender, rank))
            assert each.device == parts[0].device
            assert not each.numel() or each.data_ptr() != parts[sender].data_ptr()
    scalars = [torch.tensor(10 * rank + receiver, device=setting.device) for receiver in everyone]
    assert [int(each) for each in safe_all_to_all(scalars)] == [10 * s + rank for s in everyone]


@on(ONE_HOST)
def test_a_scatters_parts_keep_their_library_dtype_and_shape(rank, setting):
    for count in (2, 3000):
        records = np.array([(i, b"ab") for i in range(count)], [("n", ">i4"), ("s", "S2")])
        parts = [torch.ones(2, count, dtype=torch.int16), records, np.array(7, "M8[s]")]
        got, want = safe_scatter(parts if rank == 0 else None), parts[rank]
        assert (type(got), got.dtype, got.shape) == (type(want), want.dtype, want.shape)
        assert got.tolist() == want.tolist()


@on(ONE_HOST)
def test_counts_that_do_not_fit_a_record(rank, setting):
    communicator_of(None).share = 16  # as in a group of 4096
    got = safe_all_to_all([np.full(rank + receiver, rank) for receiver in range(3)])
    assert [each.tolist() for each in got] == [[sender] * (sender + rank) for sender in range(3)]


@on(NCCL.without_gpu())
def test_cupy(rank, setting):
    import cupy

    parts = [cupy.asarray(np.full(1 + receiver, rank, "i2")) for receiver in range(3)]
    assert safe_scatter(parts if rank == 1 else None, 1).get().tolist() == [1] * (1 + rank)
    got = [each.get().tolist() for each in safe_all_to_all(parts)]
    assert got == [[sender] * (1 + rank) for sender in range(3)]


@on(PAIRS[0])
def test_bad_input_on_one_rank_is_refused_on_all(rank, setting):
    one = np.ones((1, 2))
    for parts, text in [
        (None, "not NoneType"),
        (one, "not ndarray"),
        ([one], "needs 2"),
        ([one, 1], "not int"),
    ]:
        for call in (safe_scatter, safe_all_to_all):
            with pytest.raises(RankError, match=text):
                call([one, one] if rank else parts)
    with pytest.raises(RankError, match="only in their first dimension"):
        safe_all_to_all([one, one if rank else one.T])
    with pytest.raises(MismatchError, match="disagrees on the shape"):
        safe_all_to_all([one if rank else one.T] * 2)
    with pytest.raises(MismatchError, match="disagrees on the root"):
        safe_scatter([one, one], rank)


@pytest.mark.parametrize(("hosts", "after"), [(1, 0), (1, 1000), (3, 1000)])
def test_a_flipped_bit_names_its_link(hosts, after):
    def body(rank):
        parts = [np.full(1000, rank)] * 3
        first = attempt(safe_scatter, parts, 2)
        assert (safe_scatter(parts, 2) == 2).all()
        return first, attempt(safe_all_to_all, parts)

    faults = [FlippedBit(1, sender=2, after=after, call=call) for call in (1, 3)]
    for results in zip(*launch(body, 3, hosts=hosts, faults=faults), strict=True):
        assert "from rank 2 changed on their way to rank 1" in one_verdict(
            results, CorruptionError, [1, 2]
        )


@on(PAIRS[0])
def test_memory_beside_the_result_is_bounded(rank, setting):
    shorten_steps(1 << 20)
    parts = [np.ones((1500, 1500), "f4").T] * 2
    safe_barrier()
    tracemalloc.start()
    safe_all_to_all(parts)
    assert tracemalloc.get_traced_memory()[1] < 2 * parts[0].nbytes + (3 << 20)
