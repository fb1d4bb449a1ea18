"""Groups whose names differ between their members, as after `split_group` and `shrink_group`."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import commcheck
import features
from commcheck import MissingRankError, _torch, safe_barrier, safe_broadcast_str
from commcheck._comm.registry import current_registry
from verdicts import attempt

pytestmark = features.needs(hasattr(c10d, "_register_pg_in_world"), "split or shrunk groups")


def register(group, name, ranks, store):
    c10d._register_pg_in_world(
        group,
        backend_name="gloo",
        store=store,
        group_name=name,
        backend_config="cpu:gloo",
        rank_mapping={rank: group_rank for group_rank, rank in enumerate(ranks)},
    )


def connect(label, ranks, name):
    """NCCL splits without the store, so the name need not be the one under which ranks meet."""
    store = dist.PrefixStore(label, c10d._get_default_store())
    group_rank, gloo = ranks.index(dist.get_rank()), dist.ProcessGroup.BackendType.GLOO
    group = dist.ProcessGroup(store, group_rank, len(ranks))
    backend = dist.ProcessGroupGloo(store, group_rank, len(ranks))
    group._register_backend(torch.device("cpu"), gloo, backend)
    group._set_default_backend(gloo)
    group._set_group_name(name)
    return group, store


def split(label, ranks=(0, 1)):
    name = c10d._process_group_name(ranks, use_hashed_name=True)
    group, store = connect(label, ranks, name)
    register(group, name, ranks, store)
    return group


@pytest.mark.parametrize("followed_by", [(), (0,)], ids=str)
@pytest.mark.ranks(2)
def test_members_agree_on_a_key_whenever_they_use_and_destroy_groups(rank, followed_by):
    if rank in followed_by:
        commcheck.watch()
    dist.new_group([0])
    first, second, third = split("first"), split("second"), split("third")
    dist.barrier()
    if rank == 0:
        dist.destroy_process_group(first)
        dist.destroy_process_group(third)
    assert safe_broadcast_str(str(rank), 1, group=second) == "1"
    if rank == 1:
        dist.destroy_process_group(third)
    for _ in range(2):  # or torch would give the next group the name of `second`
        dist.new_group([rank])
    fourth = split("fourth")
    order = [second, fourth][:: 1 if rank else -1]
    keys = {group: _torch.group_key(group) for group in order}
    both = commcheck.safe_all_gather_object((second.group_name, keys[second], keys[fourth]))
    assert both[0][1:] == both[1][1:]
    # Later releases salt a name with a number that these members share.
    assert both[0][0] != both[1][0] or "group_count" in c10d._hash_ranks_to_str.__code__.co_names
    assert keys[second] != keys[fourth]


@pytest.mark.ranks(2)
def test_two_groups_of_the_same_ranks_are_not_taken_for_one(rank):
    dist.new_group([0])
    groups = split("first"), split("second")
    assert type(attempt(safe_barrier, group=groups[rank], timeout=0.05).error) is MissingRankError
    dist.barrier()


@pytest.mark.ranks(3)
def test_a_shrunk_default_group(rank):
    safe_barrier()
    if rank == 1:
        return
    name, store = c10d._process_group_name([0, 2], True), c10d._get_default_store()
    group, _ = connect("shrunk", [0, 2], name)
    dist.destroy_process_group()
    c10d._update_default_pg(group)
    assert current_registry() is None
    register(group, name, [0, 2], store)
    assert safe_broadcast_str(str(rank), 1) == "2"
