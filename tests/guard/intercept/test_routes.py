"""A call that repeats is not planned again, so any change in it must be noticed."""

import gc

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

import commcheck
from commcheck._guard.model.sites import is_users
from commcheck._native.guard import Signer
from commcheck.testing._launch import launch
from guard.helpers import start_guard


def all_reduce(tensor=None, **options):
    if work := dist.all_reduce(torch.ones(2, 3) if tensor is None else tensor, **options):
        work.wait()


def async_all_reduce(**options):
    all_reduce(async_op=True, **options)


def broadcast(root=0):
    dist.broadcast(torch.ones(2), root)


def all_to_all(splits=(2, 2)):
    dist.all_to_all_single(torch.ones(4), torch.ones(sum(splits)), [2, 2], list(splits))


@pytest.mark.parametrize(
    ("call", "change", "cause"),
    [
        (all_reduce, lambda: {"op": dist.ReduceOp.MAX}, "reduction"),
        (async_all_reduce, lambda: {"op": dist.ReduceOp.MAX}, "reduction"),
        (all_reduce, lambda: {"tensor": torch.ones(2, 3, dtype=torch.int32)}, "dtype"),
        (all_reduce, lambda: {"tensor": torch.ones(3, 2)}, "shape"),
        (async_all_reduce, lambda: {"tensor": torch.ones(3, 2).T}, "layout"),
        (async_all_reduce, lambda: {"tensor": torch.ones(2, 3).to_sparse()}, "layout"),
        (broadcast, lambda: {"root": 1}, "root"),
        (all_to_all, lambda: {"splits": (1, 2)}, "split sizes"),
    ],
)
def test_a_change_in_a_repeated_call(call, change, cause):
    def run(rank):
        start_guard()
        with pytest.raises(commcheck.MismatchError, match=rf"\(call 4\): .* on the {cause}"):
            for step in range(5):
                call(**change() if (rank, step) == (1, 3) else {})

    launch(run, 2)


def test_a_known_call_raises_a_fault_of_another_group(job):
    def run(rank):
        pair = dist.new_group([0, 1])
        with pytest.raises(commcheck.MismatchError, match="of group 1, ranks 0-1"):
            for step in range(10**6):
                all_reduce()
                if step == 2:
                    if rank == 1:
                        job.await_marks("launched")
                    dist.all_reduce(torch.ones(1 + rank), group=pair, async_op=True)
                    job.mark("launched")

    job.run(run)


def test_a_mode_that_is_turned_on_later_holds_for_known_calls(capsys):
    def run(rank):
        start_guard()
        for value in (1.0, 1.0, torch.nan):
            if value != 1.0:
                commcheck.guard(data=True)
            all_reduce(torch.full((2,), value))

    launch(run, 2)
    assert "feeds NaN" in capsys.readouterr().err


def test_a_group_that_takes_the_address_of_a_freed_one(capsys):
    def run(rank):
        start_guard()
        sums = []
        for other in [1, 2] * 5:
            pair = dist.new_group([0, other])
            if rank in (0, other):
                all_reduce(total := torch.tensor(rank), group=pair)
                sums.append(int(total))
            dist.barrier()
            dist.destroy_process_group(pair)
            del pair
            gc.collect()
        return sums

    assert launch(run, 3) == [[1, 2] * 5, [1] * 5, [2] * 5]
    assert "commcheck guard" not in capsys.readouterr().err


def tensor(dtype, shape, transposed):
    made = torch.empty(shape, dtype=dtype)
    return made.permute(*reversed(range(len(shape)))) if transposed and shape else made


TENSORS = st.builds(
    tensor,
    st.sampled_from([torch.int32, torch.float32]),
    st.lists(st.integers(0, 2), max_size=2),
    st.booleans(),
)
FACTS = st.recursive(st.none() | st.integers(-1, 2) | TENSORS, st.lists, max_leaves=3)


def spelled(fact):
    if torch.is_tensor(fact):
        return fact.dtype, fact.shape, fact.stride()
    return [spelled(each) for each in fact] if isinstance(fact, list) else fact


def sign(*facts, signer=Signer(is_users, torch.Tensor, torch.ScriptObject)):  # noqa: B008
    return signer.sign(*facts)


@given(st.lists(FACTS, min_size=2, max_size=12))
def test_signatures_are_equal_just_for_like_facts(facts):
    signed = [(sign(fact), spelled(fact)) for fact in facts]
    for key, spelling in signed:
        assert key
        assert all((key == other) == (spelling == others) for other, others in signed)


def test_the_place_of_a_call_is_part_of_its_signature():
    assert len({sign(1) for _ in range(2)}) == 1
    assert sign(1) != sign(1)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_what_cannot_be_signed():
    for fact in (1.0, 2**64, torch.eye(2).to_sparse_csr(), [torch.ones(1)] * 1000):
        assert sign(fact) is None
