"""Payloads that take several collectives, end in the middle of one, or are empty."""

import pickle
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import commcheck
from commcheck import CorruptionError, safe_all_gather, safe_broadcast, safe_gather
from commcheck._buffers.host_buffer import host_digests
from commcheck._transport import plan
from commcheck._transport.gpu import checksums
from commcheck._transport.gpu.nccl import _cut, _unit_for
from commcheck._transport.gpu.pipeline import even_spans
from commcheck.testing._transports import damaged_transports
from settings import CPU_OVER_NCCL, CUDA_OVER_GLOO, NCCL, NCCL_PAIR, on, with_stand_ins
from transport.gpu.helpers import SPAN, shorten_spans
from transport.gpu.stand_in import kernel, nccl, tensors

SIZES = [0, 1, 5000, SPAN - 1, SPAN, SPAN + 1, 2 * SPAN, 3 * SPAN + 7, 5 * SPAN]


def noise(seed, size):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def flip_at(origin, offset):
    def flip(sender, data):
        nonlocal offset
        if sender == origin:
            if 0 <= offset < len(data):
                data[offset] ^= 1
            offset -= len(data)

    return flip


def shorten_spans_below_chunks():
    shorten_spans()
    plan._MOST_CHUNKS_EACH = 2
    checksums._USUAL_SPAN = SPAN


@on(NCCL_PAIR, *with_stand_ins(NCCL, CPU_OVER_NCCL, CUDA_OVER_GLOO))
def test_any_mix_of_sizes(rank, setting):
    shorten_spans_below_chunks()
    choices = random.Random(0)
    mixes = [[choices.choice(SIZES) for _ in range(setting.size)] for _ in range(5)]
    only_the_root = [5 * SPAN] + [0] * (setting.size - 1)
    for turn, sizes in enumerate([only_the_root, [3 * SPAN] * setting.size, *mixes]):
        root = turn % setting.size
        want = [noise([turn, sender], size) for sender, size in enumerate(sizes)]
        mine = torch.tensor(want[rank], device=setting.device)
        for got in safe_gather(mine, root, ragged=True), safe_all_gather(mine, ragged=True):
            for tensor, values in zip(got, want, strict=True) if got else ():
                assert np.array_equal(tensor.cpu(), values), sizes
        assert np.array_equal(mine.cpu(), want[rank])
        target = (
            mine if rank == root else torch.zeros(sizes[root], dtype=mine.dtype, device=mine.device)
        )
        assert np.array_equal(safe_broadcast(target, root).cpu(), want[root])
    with torch.inference_mode():
        frozen = torch.full((SPAN,), rank, device=setting.device)
    assert (safe_broadcast(frozen, 1) == 1).all()


@on(*with_stand_ins(NCCL))
def test_a_changed_bit_is_found_in_a_chunk_that_spans_spans(rank, setting):
    shorten_spans_below_chunks()
    size = 7 * SPAN + 5
    mine = torch.tensor(noise(rank, size), device="cuda")
    for at, where in [(0, "0-262143"), (2 * SPAN, "0-262143"), (size - 1, f"262144-{size - 1}")]:
        link = f"rank 2 .* from rank 1 within bytes {where} of"
        damage = flip_at(1, at) if rank == 2 else None
        with damaged_transports(damage), pytest.raises(CorruptionError, match=link):
            safe_all_gather(mine)
        safe_all_gather(mine)


@on(*with_stand_ins(CPU_OVER_NCCL))
def test_objects_of_many_parts_cross_hosts_through_the_gpu(rank, setting):
    shorten_spans()

    def of(sender):
        # The first rank's rides in its record, and it still has to join the collectives.
        return [noise(size, size) for size in SIZES] * sender + [b"x" * 70_000 * sender]

    want = [pickle.dumps([bytes(part) for part in of(r)]) for r in range(setting.size)]
    for got in (
        commcheck.safe_gather_object(of(rank), 1),
        commcheck.safe_all_gather_object(of(rank)),
    ):
        assert got is None or [pickle.dumps([bytes(part) for part in o]) for o in got] == want
    assert commcheck.safe_broadcast_str("é" * 200_000 if rank else None, 2) == "é" * 200_000


@on(NCCL_PAIR.without_gpu())
def test_checksums_overlap_the_next_transfer_and_nothing_goes_to_the_host(rank, setting):
    shorten_spans()
    safe_broadcast(torch.ones(1, device="cuda"))
    backend, events, launch = nccl.backend_of(), [], kernel.Launch.__init__
    backend.before_launch = lambda: events.append("send")
    kernel.Launch.__init__ = lambda *arguments: events.append("sum") or launch(*arguments)
    safe_broadcast(torch.ones(6 * SPAN, dtype=torch.uint8, device="cuda"))
    # A collective waits for all that is queued before it, so its place must be before the checksum.
    assert events == ["send", "send", "sum", "send", "sum", "send", "sum", "sum"]
    assert backend.launches == [("broadcast", 4)] + [("broadcast", n * SPAN) for n in (2, 2, 1, 1)]
    safe_all_gather(torch.ones(rank + 1, device="cuda"), ragged=True)
    assert not tensors.bytes_to_host


LENGTHS = st.integers(0, 2**36) | st.integers(0, 2**29) | st.integers(0, 2**20)
SENDERS = [1, 2, 3, 8, 500, 1000, 2048, 2049, 4096]


@given(LENGTHS, st.sampled_from(SENDERS))
def test_spans_suit_the_kernel_and_bound_the_spare_memory(longest, senders):
    longest = min(longest, 2**40 // senders)  # 1 TiB in all is thousands of spans
    unit = _unit_for(senders)
    spans = list(_cut(longest, senders))
    assert unit >= SPAN and unit & (unit - 1) == 0
    assert [0, *(span.stop for span in spans)] == [*(span.start for span in spans), longest]
    assert all(span.start % unit == 0 and 0 < len(span) * senders <= 256 << 20 for span in spans)
    assert all(len(later) <= len(span) for span, later in zip(spans, spans[2:], strict=False))
    if len(spans) > 1 and senders <= 512:  # beyond that, a unit of each is already more
        assert 4 << 20 <= len(spans[-1]) * senders < 48 << 20


@pytest.mark.parametrize("senders", [1, 2, 8])
def test_256_mib_take_a_long_collective_and_a_short_one(senders):
    spans = _cut((256 << 20) // senders, senders)
    assert [len(span) * senders for span in spans] == [224 << 20, 32 << 20]


@given(st.integers(1, 20 * SPAN), st.integers(1, 5), st.sampled_from([1, 2, 4, 8]))
def test_digests_do_not_depend_on_the_spans(size, units_a_span, units_a_chunk):
    data, chunk = noise(size, size), units_a_chunk * SPAN
    chunks = SimpleNamespace(chunk_size=lambda _: chunk)
    sums = checksums.SpanChecksums(None, chunks, {0: data}, SPAN, "")
    for span in even_spans(size, units_a_span * SPAN):
        sums._append(0, span.start, len(span), host_digests([data[span.start : span.stop]], SPAN))
    assert sums.finish() == {0: host_digests([data], chunk)}
