"""Checked collectives on picklable objects."""

from typing import Any

from commcheck._base import Timeout
from commcheck._comm import Call
from commcheck._ops.pickling.pickler import dump, load
from commcheck._transport import broadcast_message, gather_messages


def safe_broadcast_object(
    obj: Any,
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> Any:
    """Returns the `obj` of global rank `src` on every rank; on `src`, the object itself."""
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
    with Call("safe_gather_object", group, timeout, tag) as call:
        return gather_objects(call, call.group_rank_of(dst, "dst"), obj) or None


def safe_all_gather_object(
    obj: Any, *, group: Any = None, timeout: Timeout = None, tag: str | int | None = None
) -> list[Any]:
    """Returns a copy of every rank's `obj` on every rank, in the group's order."""
    with Call("safe_all_gather_object", group, timeout, tag) as call:
        return gather_objects(call, None, obj)


def broadcast_object(call: Call, root: int, obj: Any) -> Any:
    sending = root == call.comm.group_rank
    message = broadcast_message(call, root, dump(obj) if sending else None)
    result = obj if sending else load(message)
    call.step("unpickle")
    return result


def gather_objects(call: Call, root: int | None, obj: Any) -> list[Any]:
    """A rank's own entry is a copy too, as in torch: callers merge into the first entry."""
    me = call.comm.group_rank
    messages = gather_messages(call, root, dump(obj)) or []
    results = [load(message, group_rank == me) for group_rank, message in enumerate(messages)]
    call.step("unpickle")
    return results
