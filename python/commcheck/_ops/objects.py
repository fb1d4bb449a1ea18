"""Checked collectives on picklable objects."""

from typing import Any

from commcheck._base import Timeout
from commcheck._comm import Call
from commcheck._ops.native import DECLINED, native
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects


def safe_broadcast_object(
    obj: Any,
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> Any:
    """Returns the `obj` of global rank `src` on every rank; on `src`, the object itself."""
    if (result := native.safe_broadcast_object(obj, src, group, timeout, tag)) is not DECLINED:
        return result
    with Call("safe_broadcast_object", group, timeout, tag) as call:
        return broadcast_object(call, call.group_rank_of(src, "src"), obj)


def safe_gather_object(
    obj: Any,
    dst: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> list[Any] | None:
    """Returns a copy of every rank's `obj` on global rank `dst`, and None elsewhere.

    The list follows the group's order.
    """
    if (result := native.safe_gather_object(obj, dst, group, timeout, tag)) is not DECLINED:
        return result
    with Call("safe_gather_object", group, timeout, tag) as call:
        return gather_objects(call, call.group_rank_of(dst, "dst"), obj) or None


def safe_all_gather_object(
    obj: Any, *, group: Any = None, timeout: Timeout = None, tag: str | int | None = None
) -> list[Any]:
    """Returns a copy of every rank's `obj` on every rank, in the group's order."""
    if (result := native.safe_all_gather_object(obj, group, timeout, tag)) is not DECLINED:
        return result
    with Call("safe_all_gather_object", group, timeout, tag) as call:
        return gather_objects(call, None, obj)
