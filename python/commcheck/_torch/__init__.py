"""Every private torch API, and every difference between torch releases."""

from commcheck._torch import cuda, objects, sharding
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
from commcheck._torch.dynamo import unseen_by_compiler, untraced
from commcheck._torch.plain_calls import (
    before_loader_workers,
    fetches_batch,
    plain_call_in,
    plain_launches,
    waits_for_loader,
)

__all__ = [
    "backend",
    "backend_names",
    "before_loader_workers",
    "cuda",
    "default_group",
    "fetches_batch",
    "follow_groups",
    "global_ranks",
    "group_key",
    "in_loader_worker",
    "is_non_member",
    "is_registered",
    "live_groups",
    "objects",
    "plain_call_in",
    "plain_launches",
    "sharding",
    "store_of",
    "tcp_address",
    "timeout_of",
    "unseen_by_compiler",
    "untraced",
    "uses_nccl",
    "waits_for_loader",
    "wraps_other_tensors",
]
