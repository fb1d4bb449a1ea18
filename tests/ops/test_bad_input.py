import mmap
import os
import pickle
import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch

import commcheck
from commcheck import (
    CorruptionError,
    MismatchError,
    RankError,
    safe_all_gather,
    safe_barrier,
    safe_broadcast,
    safe_broadcast_str,
    safe_gather,
)
from commcheck.testing import FlippedBit
from settings import EVERYWHERE, on


def expect(kind, ranks, pattern, call):
    with pytest.raises(kind, match=pattern) as caught:
        call()
    error = caught.value
    assert (error.ranks, error.group_usable) == (ranks, True)
    assert len(set(commcheck.safe_all_gather_object(str(error)))) == 1
    return error


@on(*EVERYWHERE)
def test_disagreement_is_found_before_anything_moves(rank, setting):
    odd = rank == 1
    for count in (6, 60_000):
        mine = torch.full((count,), float(rank), device=setting.device)
        cases = {
            "call": lambda t=mine: safe_gather(t) if odd else safe_broadcast(t),
            "root": lambda t=mine: safe_broadcast(t, 1 if odd else 0),
            "tag": lambda t=mine: safe_broadcast(t, tag=1 if odd else "1"),
            "dtype": lambda t=mine: safe_broadcast(t.view(torch.int32) if odd else t),
            "shape": lambda t=mine: safe_broadcast(t.view(2, -1) if odd else t.view(-1, 2)),
        }
        for field, call in cases.items():
            expect(MismatchError, (1,), f"rank 1 disagrees on the {field}\n", call)
            assert (mine == rank).all()
    rows = torch.ones(2, 3 + odd, device=setting.device)
    expect(MismatchError, (1,), r"shape=\(\*, 4\)", lambda: safe_all_gather(rows, ragged=True))
    expect(MismatchError, (1,), "shape", lambda: safe_all_gather(rows[:, :1], ragged=odd))


@pytest.mark.ranks(2)
def test_a_tie_blames_the_side_without_the_root(rank):
    expect(MismatchError, (0,), "shape", lambda: safe_broadcast(np.zeros(rank + 1), 1))
    expect(MismatchError, (1,), "tag", lambda: safe_barrier(tag=rank))


def read_only(size):
    return np.frombuffer(bytes(4 * size), np.float32)


def freed(left=0):
    tensor = torch.ones(8)[::2]
    tensor.untyped_storage().resize_(left)
    return tensor


def read_only_mapping():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.frombuffer(mmap.mmap(-1, 16, prot=mmap.PROT_READ), dtype=torch.float32)


BAD_CALLS = [
    (TypeError, "not NoneType", lambda: safe_broadcast_str(None, 1)),
    (TypeError, "not bytes", lambda: safe_broadcast_str(b"x", 1)),
    (ValueError, "src=9 is not in the group", lambda: safe_broadcast_str("x", 9)),
    (ValueError, "dst=-1 is not in the group", lambda: safe_gather(np.ones(1), -1)),
    (TypeError, "src must be a global rank", lambda: safe_broadcast_str("x", "0")),
    (TypeError, "dense", lambda: safe_broadcast(torch.ones(4).to_sparse())),
    (TypeError, "meta", lambda: safe_broadcast(torch.ones(4, device="meta"))),
    (TypeError, "not list", lambda: safe_broadcast([1.0])),
    (TypeError, "references", lambda: safe_broadcast(np.array([None]))),
    (TypeError, "mask", lambda: safe_all_gather(np.ma.ones(3))),
    (ValueError, "read-only", lambda: safe_broadcast(read_only(4))),
    (ValueError, "share memory", lambda: safe_broadcast(torch.ones(1).expand(4))),
    (ValueError, "share memory", lambda: safe_broadcast(torch.ones(9).unfold(0, 3, 2))),
    (ValueError, "read-only", lambda: safe_broadcast(read_only_mapping())),
    (ValueError, "shrunk", lambda: safe_broadcast(freed(left=27))),
    (ValueError, "freed", lambda: safe_broadcast(freed())),
    (ValueError, "one dimension", lambda: safe_gather(torch.ones(()), ragged=True)),
    (ValueError, "positive", lambda: safe_barrier(timeout=-1)),
    (ValueError, "positive", lambda: safe_barrier(timeout=float("nan"))),
    (TypeError, "timedelta", lambda: safe_barrier(timeout="5")),
    (TypeError, "tag must be", lambda: safe_barrier(tag=["x"])),
    (ValueError, "200 characters", lambda: safe_barrier(tag="x" * 10_000)),
    (MemoryError, "allocate", lambda: safe_all_gather(np.broadcast_to(1.0, (2**47,)))),
]


@on(*EVERYWHERE)
def test_a_bad_argument_on_one_rank_reaches_all(rank, setting):
    for cause, pattern, bad_call in BAD_CALLS:
        call = bad_call if rank == 1 else lambda: safe_broadcast(torch.ones(4))
        error = expect(RankError, (1,), f"(?s)failed on rank 1.*{pattern}", call)
        assert isinstance(error.__cause__, cause if rank == 1 else type(None))
    everyone = tuple(range(setting.size))
    expect(RankError, everyone, "src=9", lambda: safe_broadcast_str("x", 9))
    safe_barrier(timeout=timedelta(minutes=1), tag="🙂\udcff\n" * 60)
    safe_barrier(timeout=float("inf"))


@pytest.mark.ranks(2)
def test_a_bad_setting_is_named(rank):
    os.environ["COMMCHECK_TIMEOUT"] = "soon" if rank else " 2 min\r"
    with pytest.raises(RankError, match=r"(?s)on rank 1.*COMMCHECK_TIMEOUT: 'soon' is not a dura"):
        safe_barrier()


FLIPS = [
    FlippedBit(1, operation="safe_broadcast"),
    FlippedBit(1, operation="safe_broadcast_str"),
    FlippedBit(0, operation="safe_gather", sender=1),
    FlippedBit(0, operation="safe_all_gather", sender=1),
]


@on(*EVERYWHERE, faults=FLIPS)
def test_a_changed_bit_is_located_and_a_retry_works(rank, setting):
    mine = torch.full((100_000,), float(rank), device=setting.device)
    where = "within bytes 196608-262143 of 400000"
    cases = [
        (f"from rank 1 {where}", lambda: safe_gather(mine)),
        (f"from rank 1 {where}", lambda: safe_all_gather(mine)),
        (f"rank 1  wrong data from rank 0 {where}", lambda: safe_broadcast(mine)),
        ("bytes 0-4 of 5", lambda: safe_broadcast_str("short")),
    ]
    for pattern, call in cases:
        expect(CorruptionError, (0, 1), pattern, call)
        call()
    assert (mine == 0).all()


@on(*EVERYWHERE, faults=[FlippedBit(1, call=1), FlippedBit(1, call=2)])
def test_two_corruptions_in_a_row_end_the_group(rank, setting):
    for usable in (True, False, False):
        with pytest.raises(CorruptionError) as caught:
            safe_broadcast(torch.ones(9000, device=setting.device))
        assert (caught.value.ranks, caught.value.group_usable) == ((0, 1), usable)


@pytest.mark.parametrize(
    "kind", [commcheck.CommCheckError, *commcheck.CommCheckError.__subclasses__()]
)
def test_errors_survive_pickling(kind):
    copy = pickle.loads(pickle.dumps(kind("text", [3, 1, 3], False)))
    assert (type(copy), str(copy), copy.ranks, copy.group_usable) == (kind, "text", (1, 3), False)
    assert isinstance(copy, RuntimeError)
