"""Every private torch API, and every difference between torch releases."""

from commcheck._torch import cuda, objects
from commcheck._torch.distributed import (
    backend,
    backend_names,
    default_group,
    follow_groups,
    global_ranks,
    group_key,
    in_loader_worker,
    is_non_member,
    is_registered,
    live_groups,
    store_of,
    tcp_address,
    timeout_of,
    uses_nccl,
    wraps_other_tensors,
)
from commcheck._torch.dynamo import untraced

__all__ = [
    "backend",
    "backend_names",
    "cuda",
    "default_group",
    "follow_groups",
    "global_ranks",
    "group_key",
    "in_loader_worker",
    "is_non_member",
    "is_registered",
    "live_groups",
    "objects",
    "store_of",
    "tcp_address",
    "timeout_of",
    "untraced",
    "uses_nccl",
    "wraps_other_tensors",
]
