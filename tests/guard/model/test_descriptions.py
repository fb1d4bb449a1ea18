"""Properties of the pure parts: layouts, split sizes, and the tally of hosts."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from commcheck._guard.compare import mismatches, tally
from commcheck._guard.model.descriptions import describe
from commcheck._guard.model.journal import Journal, Kind, record
from commcheck._guard.model.layouts import GLOO, NCCL, Spec
from commcheck._guard.model.sites import Site
from commcheck._native.guard import State

RANKS = (0, 1, 2, 3)
SITE = Site("train.py:1", 0, False, False)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 9)), max_size=3))
def test_dense_means_that_offsets_fill_a_block(dimensions):
    shape, strides = [size for size, _ in dimensions], [stride for _, stride in dimensions]
    offsets = [int(np.dot(index, strides)) for index in itertools.product(*map(range, shape))]
    spec, block = Spec("float32", shape, strides), list(range(len(offsets)))
    assert spec.is_dense() == (sorted(offsets) == block)
    assert spec.is_contiguous() == (offsets == block)


def all_to_all(rank, sent, received):
    specs = [(("float32", (sum(row),), (1,)),) for row in (sent, received)]
    splits = (tuple(sent), tuple(received))
    description = describe("all_to_all_single", GLOO, RANKS, rank, None, None, *specs, splits)
    journal = Journal()
    stream = journal.sequence("world", Kind.COLLECTIVES, RANKS)
    return journal.add(stream.subject(description, SITE), 0, State.PENDING)


@given(
    st.lists(st.lists(st.integers(0, 5), min_size=4, max_size=4), min_size=4, max_size=4),
    st.none() | st.tuples(st.sampled_from(RANKS), st.sampled_from(RANKS)),
    st.permutations(RANKS),
)
def test_hashes_and_records_agree_on_split_sizes(sent, wrong, arrivals):
    received = [list(column) for column in zip(*sent, strict=True)]
    if wrong:
        sent[wrong[0]][wrong[1]] += 1
    entries = {rank: all_to_all(rank, sent[rank], received[rank]) for rank in RANKS}

    judge = tally.HashTally()
    *early, last = [judge.add(r, [tally.Share(entries[r].hashes, 1, len(RANKS))]) for r in arrivals]
    assert not any(early) and judge.is_idle()
    outcomes = {rank: told[0][0] for rank, told in last.items()}
    verdict = mismatches.judge(Kind.COLLECTIVES, "", {r: record(e) for r, e in entries.items()})
    if wrong:
        assert outcomes == {arrivals[-1]: tally.DIFFERS}
        assert set(verdict.ranks) <= set(wrong)
        assert f"rank {wrong[0]} sends {sent[wrong[0]][wrong[1]]} x float32" in verdict.message
    else:
        assert outcomes == dict.fromkeys(RANKS, tally.AGREED)
        assert verdict is None


def verdict_on_nccl(call, root, *arguments):
    """`arguments` has each rank's inputs and outputs. The hashes must say what the records say."""
    ranks, entries = tuple(range(len(arguments))), {}
    for rank, lists in enumerate(arguments):
        specs = [tuple((t.dtype, tuple(t.shape), t.stride()) for t in each) for each in lists]
        description = describe(call, NCCL, ranks, rank, root, None, *specs)
        journal = Journal()
        stream = journal.sequence("world", Kind.COLLECTIVES, ranks)
        entries[rank] = journal.add(stream.subject(description, SITE), 0, State.PENDING)
    verdict = mismatches.judge(Kind.COLLECTIVES, "", {r: record(e) for r, e in entries.items()})
    judge = tally.HashTally()
    told = [judge.add(r, [tally.Share(entries[r].hashes, 1, len(ranks))]) for r in ranks]
    outcomes = {outcome[0][0] for each in told for outcome in each.values()}
    assert (outcomes == {tally.AGREED}) == (verdict is None)
    return verdict


def test_nccl_gathers_parts_of_different_shapes_and_equal_sizes():
    wide, tall = parts = [torch.empty(480, 640), torch.empty(640, 480)]
    assert verdict_on_nccl("all_gather", None, ([wide], parts), ([tall], parts)) is None
    for outputs in ([tall, tall], [tall, wide]):
        assert verdict_on_nccl("all_gather", None, ([wide], parts), ([outputs[1]], outputs))
    transposed = verdict_on_nccl("all_gather", None, ([wide], parts), ([tall], [tall.T, tall]))
    assert "layout" in transposed.message


PLAIN, TRANSPOSED, COLUMNS = torch.empty(2, 3), torch.empty(3, 2).T, torch.empty(2, 9)[:, :3]


@pytest.mark.parametrize("call", ["scatter", "gather"])
@pytest.mark.parametrize(
    ("at_root", "own", "wrong"),
    [
        ([PLAIN] * 3, [PLAIN] * 3, False),
        ([TRANSPOSED] * 3, [TRANSPOSED] * 3, False),
        ([PLAIN, PLAIN, TRANSPOSED], [PLAIN, PLAIN, TRANSPOSED], False),
        ([PLAIN, COLUMNS, PLAIN], [PLAIN, TRANSPOSED, PLAIN], False),  # the root's own part
        ([COLUMNS] * 3, [PLAIN] * 3, True),
        ([PLAIN[0].expand(2, 3)] * 3, [PLAIN] * 3, True),
        ([TRANSPOSED] * 3, [PLAIN] * 3, True),
        ([PLAIN] * 3, [PLAIN, PLAIN, TRANSPOSED], True),
    ],
)
def test_nccl_scatters_and_gathers_raw_memory(call, at_root, own, wrong):
    lists = [(at_root if rank == 1 else [], [part]) for rank, part in enumerate(own)]
    verdict = verdict_on_nccl(call, 1, *(each[:: 1 if call == "scatter" else -1] for each in lists))
    assert "layout" in verdict.message if wrong else verdict is None


def test_nccl_scatters_into_a_view_with_gaps():
    assert verdict_on_nccl("scatter", 0, ([PLAIN] * 2, [PLAIN]), ([], [COLUMNS])).ranks == [1]


def images(*shape, channels_last):
    values = torch.arange(np.prod(shape)).view(shape)
    if not channels_last:
        return values
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return values.contiguous(memory_format=formats[len(shape)])


@pytest.mark.parametrize("call", ["all_gather_into_tensor", "reduce_scatter_tensor"])
@settings(deadline=None, derandomize=True, database=None, max_examples=400)
@given(st.tuples(*[st.integers(1, 3)] * 4), st.booleans(), st.booleans(), st.booleans())
def test_nccl_is_flagged_exactly_where_raw_memory_gives_wrong_values(
    call, shape, stacked, part_is_last, whole_is_last
):
    part = images(*shape, channels_last=part_is_last)
    wanted = (torch.stack if stacked else torch.cat)([part, part + 100])
    whole = images(*wanted.shape, channels_last=whole_is_last)
    memory = part.as_strided((part.numel(),), (1,))
    whole.as_strided((whole.numel(),), (1,)).copy_(torch.cat([memory, memory + 100]))
    lists = ([part], [whole]) if call.startswith("all_gather") else ([whole], [part])
    assert (verdict_on_nccl(call, None, lists, lists) is None) == torch.equal(whole, wanted)


def test_a_flat_buffer_takes_any_order_that_all_ranks_share():
    last, first = (images(2, 3, 4, 5, channels_last=flag) for flag in (True, False))
    call, flat = "all_gather_into_tensor", torch.empty(240)
    assert verdict_on_nccl(call, None, ([last], [flat]), ([last], [flat])) is None
    assert "layout" in verdict_on_nccl(call, None, ([last], [flat]), ([first], [flat])).message


def test_what_torch_itself_refuses_on_nccl_is_no_flaw():
    lists = [COLUMNS], [torch.empty(4, 3)]
    assert verdict_on_nccl("all_gather_into_tensor", None, lists, lists) is None
