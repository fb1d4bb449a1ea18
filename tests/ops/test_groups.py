import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commcheck
from commcheck._comm import hosts_of
from commcheck.testing._launch import launch
from settings import EVERYWHERE, on


@on(*EVERYWHERE)
def test_subgroups_speak_in_global_ranks(rank, setting):
    members = [setting.size - 2, setting.size - 1] if setting.size < 4 else [1, 2, 3]
    group = dist.new_group(members)
    if rank in members:
        assert commcheck.safe_broadcast_str(str(rank), group=group) == str(members[0])
        mine = torch.full((5000,), rank, device=setting.device)
        gathered = commcheck.safe_gather(mine, members[-1], group=group)
        assert (gathered and [int(t[0]) for t in gathered]) == (
            members if rank == members[-1] else None
        )
        assert commcheck.safe_broadcast(mine, members[-1], group=group)[0] == members[-1]
        with pytest.raises(commcheck.MismatchError) as caught:
            commcheck.safe_barrier(group=group, tag=int(rank == members[-1]))
        assert caught.value.ranks == (members[-1],)
    else:
        with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
            commcheck.safe_barrier(group=group)
    commcheck.safe_barrier()


@pytest.mark.ranks(2)
def test_a_group_of_one_and_a_destroyed_group(rank):
    alone = [dist.new_group([r]) for r in range(2)][rank]
    assert commcheck.safe_broadcast_str("mine", rank, group=alone) == "mine"
    group = dist.new_group()
    commcheck.safe_barrier(group=group)
    dist.destroy_process_group(group)
    for dead in (group, "world", []):
        with pytest.raises(ValueError, match="live process group"):
            commcheck.safe_barrier(group=dead)


@pytest.mark.parametrize("store", ["agent", "rank0", "file"])
@pytest.mark.parametrize("hosts", [[[0, 1, 2, 3]], [[0, 1], [2, 3]]], ids=["one-host", "2x2"])
def test_each_kind_of_store(store, hosts):
    def body(rank):
        assert commcheck.safe_broadcast(np.full(9000, rank), 3).tolist() == [3] * 9000
        return hosts_of()

    assert launch(body, 4, hosts=len(hosts), store=store) == [hosts] * 4


@pytest.mark.ranks(4)
def test_hosts_whose_ranks_are_interleaved(rank):
    os.environ["COMMCHECK_HOST_ID"] = str(rank % 2)
    assert commcheck.safe_broadcast(np.full(9000, rank), 3).tolist() == [3] * 9000
    assert [int(a[0]) for a in commcheck.safe_all_gather(np.full(9000, rank))] == [0, 1, 2, 3]
    assert hosts_of() == [[0, 2], [1, 3]]


def test_with_no_group_a_collective_acts_as_on_one_rank(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    for size in (3, 100_000):
        tensor = torch.arange(size)
        assert commcheck.safe_broadcast_str("x" * size) == "x" * size
        assert commcheck.safe_broadcast(tensor, 0) is tensor
        for (copy,) in (
            commcheck.safe_gather(tensor),
            commcheck.safe_all_gather(tensor, ragged=True),
        ):
            assert torch.equal(copy, tensor) and copy.data_ptr() != tensor.data_ptr()
    commcheck.safe_barrier()
    with pytest.raises(commcheck.RankError, match="src=1 is not in the group"):
        commcheck.safe_broadcast_str("x", 1)


def test_a_launcher_that_expects_more_ranks_is_not_ignored(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(commcheck.CommCheckError, match="WORLD_SIZE is 4"):
        commcheck.safe_barrier()


def test_import_needs_no_torch_and_starts_no_thread():
    program = """
import sys, threading, commcheck
assert commcheck.safe_broadcast_str("a") == "a"
assert not {"torch", "rich", "psutil", "cloudpickle", "commcheck._buffers.cuda"} & {*sys.modules}
assert threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
