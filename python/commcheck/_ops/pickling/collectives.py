"""The collectives on objects, within a call."""

from typing import Any

from commcheck._comm import Call
from commcheck._ops.pickling.pickler import dump, load
from commcheck._transport import Message, broadcast_message, gather_messages


def broadcast_object(call: Call, root: int, obj: Any, announced: Message | None = None) -> Any:
    """`announced` is the pickle whose size a native call has posted. `dump` may give another."""
    sending = root == call.comm.group_rank
    message = broadcast_message(call, root, (announced or dump(obj)) if sending else None)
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
