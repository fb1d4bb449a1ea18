"""Properties of the pure parts: layouts, split sizes, and the tally of hosts."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from commcheck._guard import findings, tally
from commcheck._guard.descriptions import describe
from commcheck._guard.journal import Journal, Kind, record
from commcheck._guard.layouts import GLOO, Spec
from commcheck._guard.sites import Site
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
    stream = journal.stream("world", Kind.COLLECTIVES, RANKS)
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

    judge = tally.Tally()
    *early, last = [judge.add(r, [tally.Share(entries[r].mark, 1, len(RANKS))]) for r in arrivals]
    assert not any(early) and judge.is_idle()
    outcomes = {rank: told[0][0] for rank, told in last.items()}
    verdict = findings.judge(Kind.COLLECTIVES, "", {r: record(e) for r, e in entries.items()})
    if wrong:
        assert outcomes == {arrivals[-1]: tally.DIFFERS}
        assert set(verdict.ranks) <= set(wrong)
        assert f"rank {wrong[0]} sends {sent[wrong[0]][wrong[1]]} x float32" in verdict.message
    else:
        assert outcomes == dict.fromkeys(RANKS, tally.AGREED)
        assert verdict is None
