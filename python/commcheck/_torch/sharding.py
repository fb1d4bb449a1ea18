"""Which part of a DTensor or of a flat parameter a rank holds. torch is never imported here."""

import sys
from typing import Any, NamedTuple

from commcheck._torch.distributed import global_ranks

_DTENSOR, _OLD_DTENSOR = "torch.distributed.tensor._api", "torch.distributed._tensor.api"
# The package of `fully_shard`, since torch 2.6 and before.
FULLY_SHARD = "torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp"


class LocalPart(NamedTuple):
    """This rank's part of a tensor."""

    whole: str  # its dtype and shape
    layout: str  # equal on all ranks, for all tensors that are divided alike
    position: tuple[int, ...] | None  # equal on ranks with the same part; None if there is no part
    values: Any


def is_dtensor(tensor: Any) -> bool:
    api = sys.modules.get(_DTENSOR) or sys.modules.get(_OLD_DTENSOR)
    return isinstance(tensor, getattr(api, "DTensor", ()))


def local_part(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def shard_of(tensor: Any) -> LocalPart:
    """Of a DTensor. The terms of a partial sum are no part: they may differ though it does not."""
    mesh, placements = tensor.device_mesh, tensor.placements
    coordinate, position = mesh.get_coordinate(), None
    if coordinate is not None and not any(each.is_partial() for each in placements):
        pairs = zip(coordinate, placements, strict=True)
        position = tuple(0 if each.is_replicate() else int(at) for at, each in pairs)
    layout = f"{list(placements)} on a mesh {tuple(mesh.shape)} {mesh.mesh_dim_names or ''}"
    whole = f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"
    values = tensor._local_tensor
    if type(values).__name__ == "AsyncCollectiveTensor":
        values = values.wait()
    return LocalPart(whole, layout.strip(), position, values)


def replicas_of(tensor: Any) -> tuple[int, ...]:
    """The ranks that hold the same part of a DTensor as this one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return ()
    pairs = zip(coordinate, tensor.placements, strict=True)
    index = tuple(slice(None) if each.is_replicate() else at for at, each in pairs)
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def context_of(group: Any) -> Any:
    """What all of a model's `fully_shard` states share, given one of its parameter groups."""
    package = type(group).__module__.rpartition(".")[0]
    module = group.modules[0] if hasattr(group, "modules") else group.module
    return sys.modules[f"{package}._fsdp_state"]._get_module_fsdp_state(module)._state_ctx


def _handle_of(module: Any) -> Any:
    handle = vars(module).get("_handle")
    return handle if type(handle).__name__ == "FlatParamHandle" else None


def flat_shards_of(module: Any) -> dict[str, LocalPart]:
    """The parameters that a FullyShardedDataParallel has flattened, by name."""
    if (handle := _handle_of(module)) is None:
        return {}
    flat, is_sharded = handle.flat_param, handle.uses_sharded_strategy
    layout = f"FSDP over {handle.world_size if is_sharded else 1} ranks"
    values = flat._local_shard if hasattr(flat, "_local_shard") else flat.data
    return {
        name: LocalPart(
            f"{str(values.dtype).removeprefix('torch.')} {tuple(shape)}",
            layout,
            (handle.rank if is_sharded else 0,),
            values.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0),
        )
        for name, shape, part in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)
    }


def flat_replicas_of(module: Any) -> dict[int, tuple[int, ...]]:
    """The ranks with the same part of a FullyShardedDataParallel's parameters, by their ids."""
    if (handle := _handle_of(module)) is None:
        return {}
    group = vars(module).get("_inter_node_pg") if handle.uses_sharded_strategy else None
    group = group if handle.uses_sharded_strategy else handle.process_group
    flat = handle.flat_param
    ranks = () if group is None else tuple(sorted(global_ranks(group)))
    return {id(each): ranks for each in flat._params or [flat]}


def is_view_of_flat(tensor: Any) -> bool:
    """FullyShardedDataParallel leaves these where the parameters were, often without memory."""
    return bool(getattr(tensor._base, "_is_flat_param", False))
