"""Moves payloads whose sizes all ranks have agreed on, and confirms them."""

from commcheck import _torch
from commcheck._comm import MAX_PAYLOAD, Call
from commcheck._transport.confirmation import confirm
from commcheck._transport.plan import Pattern, Payloads, Plan, size_of
from commcheck._transport.routing import move_on_hosts


def record_room(call: Call, pattern: Pattern) -> int:
    """The most bytes that ride in a sender's record and so need no transfer."""
    return MAX_PAYLOAD if pattern is Pattern.BROADCAST else call.comm.share


def transfer(call: Call, plan: Plan, payloads: Payloads) -> None:
    comm = call.comm
    if comm.size == 1:
        return
    payloads = {
        sender: parts
        for sender, parts in payloads.items()
        if plan.readers(sender) and size_of(parts)
    }
    hint = ""
    if len(comm.hosts) > 1 and "cpu" not in _torch.backend_names(comm.live_group()):
        from commcheck._transport.gpu import COLLECTIVE_HINT, move_staged

        digests, hint = move_staged(call, plan, payloads), COLLECTIVE_HINT
    else:
        digests = move_on_hosts(call, plan, payloads) if payloads else {}
    confirm(call, plan, payloads, digests, hint)
