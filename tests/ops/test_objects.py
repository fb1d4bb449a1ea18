import threading

import numpy as np
import pytest
import torch

import commcheck as cc
from commcheck.testing import FlippedBit

on_each_route = pytest.mark.parametrize(
    "hosts", [pytest.param(hosts, marks=pytest.mark.ranks(3, hosts=hosts)) for hosts in (1, 2)]
)


def payload(rank, size):
    return {
        "array": np.full(size, rank),
        "tensor": torch.full((size, 2), float(rank)),
        "bytes": bytes([rank]) * size,
    }


def check(got, rank, size):
    want = payload(rank, size)
    assert np.array_equal(got["array"], want["array"]) and got["bytes"] == want["bytes"]
    assert torch.equal(got["tensor"], want["tensor"])


def explode(only):
    if torch.distributed.get_rank() == only:
        raise ImportError("no such class here")


class Unloadable:
    def __init__(self, only):
        self.only = only

    def __reduce__(self):
        return explode, (self.only,)


@on_each_route
def test_objects_of_any_size(rank, hosts):
    sizes = [0, 300_000, 7]
    for size in sizes:
        own = payload(rank, size)
        got = cc.safe_broadcast_object(own, src=1)
        check(got, 1, size)
        assert (got is own) == (rank == 1)
    gathered = cc.safe_gather_object(payload(rank, sizes[rank]), dst=2)
    assert (gathered is None) == (rank != 2)
    for results in [gathered or [], cc.safe_all_gather_object(payload(rank, sizes[rank]))]:
        for sender, got in enumerate(results):
            check(got, sender, sizes[sender])
    assert cc.safe_all_gather_object(None) == [None] * 3


@pytest.mark.ranks(2)
def test_a_ranks_own_entry_is_a_copy(rank):
    for size in (3, 100_000):
        own = payload(rank, size)
        for got in cc.safe_all_gather_object(own):
            got["array"] += 1
            got["tensor"] += 1
            got.clear()
        check(own, rank, size)


@on_each_route
def test_a_failure_to_pickle_or_unpickle_reaches_all(rank, hosts):
    with pytest.raises(cc.RankError, match="cannot pickle") as caught:
        cc.safe_gather_object(threading.Lock() if rank == 1 else rank)
    assert caught.value.ranks == (1,)
    with pytest.raises(cc.RankError, match="no such class here") as caught:
        cc.safe_broadcast_object(Unloadable(2))
    assert caught.value.ranks == (2,)
    assert isinstance(caught.value.__cause__, ImportError) == (rank == 2)
    assert cc.safe_all_gather_object(rank) == [0, 1, 2]


@pytest.mark.ranks(2, faults=[FlippedBit(rank=1)])
def test_damaged_bytes_are_never_unpickled():
    with pytest.raises(cc.CorruptionError):
        cc.safe_broadcast_object([Unloadable(1), "x" * 1000])


@pytest.mark.gpu
@pytest.mark.ranks(2, backend="nccl")
def test_a_gpu_tensor_arrives_on_the_receivers_gpu(rank):
    own = torch.full((100_000,), float(rank), device="cuda")
    for sender, got in enumerate(cc.safe_all_gather_object([own, own[:3]])):
        assert got[0].device == own.device and got[0].mean() == sender
        assert got[0].data_ptr() == got[1].data_ptr()
    gpus = range(torch.cuda.device_count())
    assert list(filter(torch._C._cuda_hasPrimaryContext, gpus)) == [own.device.index]


@pytest.mark.parametrize("size", [3, 100_000])
def test_without_a_process_group(size):
    own = payload(1, size)
    assert cc.safe_broadcast_object(own) is own
    for (got,) in [cc.safe_gather_object(own), cc.safe_all_gather_object(own)]:
        check(got, 1, size)
        assert not np.shares_memory(got["array"], own["array"])
