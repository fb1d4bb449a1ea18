"""The adapter to torch.distributed: its private APIs are used here and nowhere else.

torch is never imported here. A program that has a process group has imported it already.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Store

_C10D = "torch.distributed.distributed_c10d"
_USUAL_TIMEOUT = 600.0


class _Extension(NamedTuple):
    seconds: float
    granted: float  # on the monotonic clock, as NCCL's watchdog counts
    launches: int  # of the backend until then


_extensions: weakref.WeakKeyDictionary[ProcessGroup, _Extension] = weakref.WeakKeyDictionary()
_follow_lock = threading.Lock()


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
    if group is default_group():  # after shrink_group, torch's table has the ranks from before
        return list(range(group.size()))
    places: dict[int, int] = sys.modules[_C10D]._world.pg_group_ranks[group]
    return sorted(places, key=places.__getitem__)


def group_name(group: ProcessGroup) -> str:
    try:
        return group.group_name
    except AttributeError:  # torch 2.1
        return str(sys.modules[_C10D]._world.pg_names[group])


def group_key(group: ProcessGroup) -> str:
    """What all members of a group call it, and no other group of this default group."""
    name = group_name(group)
    if group is default_group():
        name = "0"
    elif not _is_counted(name):
        name = f"split{follow_groups().ordinal(group)}"
    return f"{name}-{zlib.crc32(str(global_ranks(group)).encode()):08x}"


def _is_counted(name: str) -> bool:
    """Whether it comes from the count of `new_group` calls, which every rank keeps."""
    return name.isdecimal() and len(name) < 10


class _GroupNames(dict["ProcessGroup", str]):
    """Replaces torch's table of names, to number each group before it is destroyed.

    `split_group` salts a name with the rank's own number of live groups, so members may differ in
    it. They do create the groups that have the same ranks in the same order.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._counts: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._ordinals: dict[int, int] = {}  # by the id of the group
        # All that remains of a group that was destroyed earlier is its tag.
        tags = list(sys.modules[_C10D]._world.tags_to_pg.items())
        self._tags = [(tag.removeprefix("ptd:"), bool(groups)) for tag, groups in tags]

    def ordinal(self, group: ProcessGroup) -> int:
        """How many groups with the same ranks and a salted name came before this one."""
        with self._lock:
            self._number_new_groups()
            return self._ordinals.get(id(group), 0)

    def __delitem__(self, group: ProcessGroup) -> None:
        with self._lock:
            self._number_new_groups()
            self._ordinals.pop(id(group), None)
            super().__delitem__(group)

    def clear(self) -> None:
        with self._lock:
            super().clear()
            for table in (self._counts, self._ordinals, self._tags):
                table.clear()

    def _number_new_groups(self) -> None:
        for group, places in sys.modules[_C10D]._world.pg_group_ranks.copy().items():
            if group in self and id(group) not in self._ordinals:
                if group is default_group() or _is_counted(group_name(group)):
                    continue
                ranks = tuple(places)
                unseen = self._destroyed_unseen(ranks, self[group])
                self._ordinals[id(group)] = self._counts[ranks] + unseen
                self._counts[ranks] += 1

    def _destroyed_unseen(self, ranks: tuple[int, ...], name: str) -> int:
        """The groups of these ranks that came before `name` and went before this table came."""
        destroyed = set()
        for earlier, live in self._tags:
            if live and earlier == name:
                break
            if not live:
                destroyed.add(earlier)
        stem = "_".join(map(str, ranks))
        salted = (f"{stem}_{salt}".encode() for salt in range(len(self._tags) if destroyed else 0))
        return sum(
            hashlib.sha1(each, usedforsecurity=False).hexdigest() in destroyed for each in salted
        )


def follow_groups() -> _GroupNames:
    """From now on, notes what torch keeps no readable record of."""
    c10d: Any = sys.modules[_C10D]
    with _follow_lock:
        if not isinstance(c10d._pg_names, _GroupNames):
            table = _GroupNames()
            table |= c10d._pg_names  # no call, so no other thread runs before the next line
            c10d._pg_names = table
            _follow_extensions(c10d)
        names: _GroupNames = c10d._pg_names
        return names


def _follow_extensions(c10d: Any) -> None:
    """On a hit in its cache, Inductor extends NCCL's time-out by what the other ranks may need."""
    if (extend := getattr(c10d, "_add_ephemeral_timeout_for_all_pgs", None)) is None:
        return

    @functools.wraps(extend)
    def extend_and_note(timeout: timedelta) -> None:
        extend(timeout)
        for group in list(c10d._world.pg_map):
            if uses_nccl(group):
                seconds = _extension_of(group) + timeout.total_seconds()
                _extensions[group] = _Extension(seconds, time.monotonic(), launches_on(group))

    c10d._add_ephemeral_timeout_for_all_pgs = extend_and_note


def live_groups() -> list[ProcessGroup]:
    """Those that this rank is a member of."""
    groups = list(sys.modules[_C10D]._world.pg_group_ranks)
    return [group for group in groups if type(group) is not int]


def store_of(group: ProcessGroup) -> Store:
    store: Store = sys.modules[_C10D]._world.pg_map[group][1]
    return store


def init_unwatched(device: Any, store: Store, rank: int, size: int, timeout: timedelta) -> None:
    """Starts the default group for a device. NCCL's watchdog never ends the process."""
    dist = sys.modules["torch.distributed"]
    # The variable was renamed in torch 2.2, which also brought this class.
    prefix = "TORCH_" if hasattr(dist, "DistNetworkError") else ""
    os.environ[f"{prefix}NCCL_ASYNC_ERROR_HANDLING"] = "0"
    options = {"store": store, "rank": rank, "world_size": size, "timeout": timeout}
    if device.type == "cuda" and hasattr(dist.ProcessGroup, "bound_device_id"):
        options["device_id"] = device
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", **options)


def destroy_groups() -> None:
    """`destroy_process_group()`, which on old releases can deadlock right after a call on Gloo.

    A group is freed with the GIL held, and joins threads that may need it to free their tensors.
    A backend that Python holds is freed without.
    """
    _backends = [
        group._get_backend(device)
        for group in live_groups()
        for device in getattr(group, "_device_types", ())
    ]
    sys.modules[_C10D].destroy_process_group()


def allows_guard() -> bool:
    """Whether a kernel in Python can pass a call on unchanged, as it can since torch 2.4."""
    return hasattr(sys.modules["torch._ops"].OpOverload, "redispatch")


@functools.cache
def after_default_group_changes(action: Callable[[], None]) -> None:
    c10d: Any = sys.modules[_C10D]
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_act(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        action()

    c10d._update_default_pg = update_and_act


def made_own_store() -> bool:
    """Whether `init_process_group` has returned, and was given no store."""
    return sys.modules[_C10D]._default_pg_init_method is not None


def backend_names(group: ProcessGroup) -> dict[str, str]:
    """Such as {"cpu": "gloo", "cuda": "nccl"}."""
    config: str = sys.modules[_C10D].get_backend_config(group)
    return dict(entry.split(":", 1) for entry in config.split(",") if ":" in entry)


def backend(group: ProcessGroup, device_type: str) -> Any:
    """Calls on it bypass the dispatcher, and so the guard."""
    return group._get_backend(sys.modules["torch"].device(device_type))


def asynchronous_options(collective: str, root: int | None) -> Any:
    """For a call on a GPU backend's own stream, after what the current one holds."""
    options = getattr(sys.modules["torch"]._C._distributed_c10d, f"{collective}Options")()
    if hasattr(options, "asyncOp"):  # without it, every call is like that
        options.asyncOp = True
    if root is not None:
        options.rootRank = root
    return options


def uses_nccl(group: ProcessGroup) -> bool:
    return is_registered(group) and "nccl" in backend_names(group).values()


def timeout_of(group: ProcessGroup, backend_name: str = "nccl") -> float:
    """The shortest time-out of the group's backends, in seconds. NCCL's may be extended for now."""
    return _configured_timeout(group) + (_extension_of(group) if backend_name == "nccl" else 0.0)


def _configured_timeout(group: ProcessGroup) -> float:
    backends = [group._get_backend(device) for device in group._device_types]
    options = [getattr(getattr(each, "wrapped_pg", each), "options", None) for each in backends]
    timeouts = [each._timeout.total_seconds() for each in options if each is not None]
    return float(min(timeouts, default=_USUAL_TIMEOUT))


def _extension_of(group: ProcessGroup) -> float:
    """NCCL drops it when the next collective completes, which Python cannot see.

    So it holds until more have been launched and the extended time-out has passed once.
    """
    if (extension := _extensions.get(group)) is None:
        return 0.0
    used = time.monotonic() - extension.granted > _configured_timeout(group) + extension.seconds
    return 0.0 if used and launches_on(group) > extension.launches + 1 else extension.seconds


def launches_on(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # a backend that keeps no count
        return 0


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
