"""`assert_same` compares the parts of sharded tensors between the ranks that hold the same part."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import commcheck as cc
import features


def layers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 3))
    torch.manual_seed(1)
    return model


@pytest.mark.ranks(4, preload=["torch.distributed.fsdp", "torch.distributed.tensor"])
def test_dtensors_and_fsdp_models():
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    DTensor, Replicate, Shard = map(features.of_dtensor, ["DTensor", "Replicate", "Shard"])
    Partial = features.of_dtensor("Partial") or features.of_dtensor("_Partial")
    rank, mesh = dist.get_rank(), features.cpu_mesh(2, 2, mesh_dim_names=("dp", "tp"))

    def spread(value, *placements, on=mesh):
        return DTensor.from_local(torch.full((2,), float(value)), on, placements, run_check=False)

    cc.assert_same([spread(rank, Shard(0), Shard(0)), spread(rank, Partial(), Replicate())])
    cc.assert_same({"w": spread(rank % 2, Replicate(), Shard(0)), "step": 3})
    for different, odd in [
        (spread(rank == 3, Replicate(), Shard(0)), (3,)),
        (spread(rank == 1, Replicate(), Replicate()), (1,)),
        (spread(rank == 2, Shard(0), on=mesh["tp"]), (2,)),
        (spread(0, Replicate(), Partial() if rank == 0 else Replicate()), (0,)),
    ]:
        with pytest.raises(cc.MismatchError, match=r"first at \['w'\]") as caught:
            cc.assert_same({"own": spread(rank, Shard(0), Shard(0)), "w": different})
        assert caught.value.ranks == odd

    def flat(**options):
        model = layers()
        model[1].requires_grad_(False)
        options |= {"device_mesh": mesh, "device_id": torch.device("cpu")}
        options |= {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
        model[1] = FullyShardedDataParallel(model[1], **options)
        return FullyShardedDataParallel(model, **options)

    sharded = [features.fully_shard(layers(), mesh)] if features.find_fully_shard() else []
    for model in (*sharded, flat(), flat(use_orig_params=True)):
        cc.assert_same(model)
        model(torch.ones(4)).sum().backward()
        cc.assert_same(model)
        if rank == 2:
            first = next(model.parameters()).data
            (first.to_local() if isinstance(first, DTensor) else first).view(-1)[0] += 1
        with pytest.raises(cc.MismatchError, match=r"rank 2, first at \S*0.weight"):
            cc.assert_same(model)
    with pytest.raises(cc.RankError, match="Pass the FSDP model"):
        cc.assert_same(list(model.parameters()))
