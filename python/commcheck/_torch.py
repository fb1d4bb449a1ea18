"""The adapter to torch.distributed: its private APIs are used here and nowhere else.

torch is never imported here. A program that has a process group has imported it already.
"""

from __future__ import annotations

import sys
import zlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_C10D = "torch.distributed.distributed_c10d"
_USUAL_TIMEOUT = 600.0


def default_group() -> ProcessGroup | None:
    try:
        group: ProcessGroup | None = sys.modules[_C10D]._world.default_pg
    except (KeyError, AttributeError):  # not imported, or not to the end yet
        return None
    return group


def is_registered(group: object) -> bool:
    """Whether this is a group of this rank that has not been destroyed."""
    try:
        return group in sys.modules[_C10D]._world.pg_map
    except (KeyError, TypeError):
        return False


def is_non_member(group: object) -> bool:
    """Whether this is what `new_group` gives the ranks that it leaves out."""
    c10d = sys.modules.get(_C10D)
    return c10d is not None and type(group) is int and group == c10d.GroupMember.NON_GROUP_MEMBER


def global_ranks(group: ProcessGroup) -> list[int]:
    places: dict[int, int] = sys.modules[_C10D]._world.pg_group_ranks[group]
    return sorted(places, key=places.__getitem__)


def group_key(group: ProcessGroup) -> str:
    """What all members of a group call it."""
    return f"{group.group_name}-{zlib.crc32(str(global_ranks(group)).encode()):08x}"


def memberships() -> dict[int, list[int]]:
    """The global ranks of each of this rank's groups, by the id of the group."""
    groups = sys.modules[_C10D]._world.pg_group_ranks.copy()
    return {id(group): list(ranks) for group, ranks in groups.items() if type(group) is not int}


def store_of(group: ProcessGroup) -> Store:
    store: Store = sys.modules[_C10D]._get_process_group_store(group)
    return store


def tcp_port(store: Store) -> int | None:
    """The server's port, if there is a TCPStore under the prefixes."""
    c10d = sys.modules[_C10D]
    while isinstance(store, c10d.PrefixStore):
        store = store.underlying_store
    return store.port if isinstance(store, sys.modules["torch.distributed"].TCPStore) else None


def backend_names(group: ProcessGroup) -> dict[str, str]:
    """Such as {"cpu": "gloo", "cuda": "nccl"}."""
    config: str = sys.modules[_C10D].get_backend_config(group)
    return dict(entry.split(":", 1) for entry in config.split(",") if ":" in entry)


def backend(group: ProcessGroup, device_type: str) -> Any:
    """Calls on it bypass the dispatcher, and so the guard."""
    return group._get_backend(sys.modules["torch"].device(device_type))


def timeout_of(group: ProcessGroup) -> float:
    """The shortest time-out of the group's backends, in seconds."""
    backends = [group._get_backend(device) for device in group._device_types]
    options = [getattr(getattr(each, "wrapped_pg", each), "options", None) for each in backends]
    timeouts = [each._timeout.total_seconds() for each in options if each is not None]
    return float(min(timeouts, default=_USUAL_TIMEOUT))


def in_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def wraps_other_tensors(tensor: Any) -> bool:
    """Whether this is a DTensor, ShardedTensor, fake tensor or the like."""
    torch = sys.modules["torch"]
    return bool(
        type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
