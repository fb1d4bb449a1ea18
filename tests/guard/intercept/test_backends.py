"""Off Gloo on the CPU, the guard must neither wait for a call nor read its values."""

import time

import pytest
import torch
import torch.distributed as dist

import commcheck
from commcheck.testing._launch import launch
from guard.helpers import group_on_unknown_backend, start_guard
from settings import NCCL_PAIR, on
from transport.gpu.helpers import keep_busy


def calls(device, group=None):
    values, whole = torch.ones(4, device=device), torch.ones(8, device=device)
    for _ in range(2):  # planned, and then repeated
        dist.all_reduce(values, group=group)
        dist.broadcast(values, 0, group, async_op=True).wait()
        dist.all_gather_into_tensor(whole, values, group)
        (dist.recv if dist.get_rank() else dist.send)(values, 1 - dist.get_rank(), group)
    return whole


def test_the_default_mode_runs_no_tensor_operation():
    def operations():
        with torch.autograd.profiler.profile() as profile:
            calls("cpu")
        return sorted(each.name for each in profile.function_events if "aten::" in each.name)

    def run(rank):
        plain = operations()
        commcheck.guard()
        assert operations() == plain != []

    launch(run, 2)


def test_an_unknown_backend_is_checked():
    def run(rank):
        commcheck.guard(strict=True, data=True)
        group = group_on_unknown_backend()
        assert calls("cpu", group).tolist() == [4] * 8
        with pytest.raises(commcheck.MismatchError, match="rank 1 disagrees on the shape"):
            dist.all_reduce(torch.ones(2 + rank), group=group)

    launch(run, 2)


def test_a_rank_that_is_absent_from_a_call_whose_end_is_unseen(monkeypatch, capsys):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", "0.5")

    def run(rank):
        start_guard()
        dist.barrier(group := group_on_unknown_backend())
        time.sleep(60 * rank)
        dist.all_reduce(torch.ones(1), group=group)

    launch(run, 2, may_die=[0], abandon=[1])
    assert "MissingRankError: all_reduce (call 2 of group 1" in capsys.readouterr().err


@on(NCCL_PAIR)
def test_the_default_mode_does_not_wait_for_the_gpu(setting):
    calls("cuda")  # NCCL waits while it builds its communicators
    torch.cuda.synchronize()
    commcheck.guard()
    keep_busy(5)
    (busy := torch.cuda.Event()).record()
    whole = calls("cuda")
    assert not busy.query()
    assert whole.tolist() == [4] * 8


@on(NCCL_PAIR)
def test_nccl_never_sees_a_faulty_call_in_strict_mode(rank, setting):
    commcheck.guard(strict=True, data=True)
    assert calls("cuda").tolist() == [4] * 8
    with pytest.raises(commcheck.MismatchError, match="rank 1 disagrees on the shape"):
        dist.all_reduce(torch.ones(2 + rank, device="cuda"))
    dist.all_reduce(poisoned := torch.full((2,), torch.nan if rank else 1.0, device="cuda"))
    assert poisoned.isnan().all()
    assert calls("cuda").tolist() == [4] * 8


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="needs torch 2.14")
@on(NCCL_PAIR)
def test_a_gather_into_one_tensor_is_checked(rank, setting):
    commcheck.guard(strict=True, data=True)
    mine = torch.full((2,), rank, device=setting.device)
    whole = mine.new_empty(setting.size, 2) if rank == 0 else None
    dist.gather_single(mine, whole)
    assert rank or whole[:, 1].tolist() == list(range(setting.size))
    with pytest.raises(commcheck.MismatchError, match="rank 1 disagrees on the shape"):
        dist.gather_single(mine[:1] if rank == 1 else mine, whole)
