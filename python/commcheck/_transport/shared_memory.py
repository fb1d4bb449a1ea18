"""The part of a transfer that stays on this host."""

from commcheck._comm import Call
from commcheck._native.host import Stream
from commcheck._transport.plan import Digests, Payloads, Plan, size_of


def stream(
    call: Call, plan: Plan, payloads: Payloads, writers: dict[int, int], readers: list[int]
) -> Digests:
    """Moves each sender's payload in `writers` from the local rank given for it.

    `readers` are the local ranks that read what this one writes.
    """
    comm = call.comm
    host, member = comm.rounds.host, comm.local.index
    if host is None or not writers:
        return {}
    lanes = [
        (member(writer), payloads[sender], plan.chunk_bytes(size_of(payloads[sender])))
        for sender, writer in writers.items()
    ]
    moving = Stream(
        host, lanes, [member(group_rank) for group_rank in readers if group_rank != comm.group_rank]
    )
    call.move("moving data through shared memory", moving.pump)
    return dict(zip(writers, moving.digests(), strict=True))
