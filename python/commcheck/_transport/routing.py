"""Splits each pattern between shared memory and the links between hosts."""

from commcheck._comm import Call
from commcheck._transport.plan import Digests, Pattern, Payloads, Plan
from commcheck._transport.point_to_point import Hop, relay
from commcheck._transport.shared_memory import stream


def move_on_hosts(call: Call, plan: Plan, payloads: Payloads) -> Digests:
    if plan.root is None:
        return _all_gather(call, plan, payloads)
    move = _broadcast if plan.pattern is Pattern.BROADCAST else _gather
    return move(call, plan, payloads, plan.root)


def _broadcast(call: Call, plan: Plan, payloads: Payloads, root: int) -> Digests:
    """Down a binary tree of hosts, then from each host's head to its other ranks."""
    comm = call.comm
    head = root if root in comm.local else comm.local[0]
    digests = {}
    if comm.group_rank == head and len(comm.hosts) > 1:
        heads = [root, *(group_ranks[0] for group_ranks in comm.hosts if root not in group_ranks)]
        node = heads.index(head)
        parent = heads[(node - 1) // 2] if node else None
        digests = relay(
            call, plan, payloads, [Hop(root, parent, heads[2 * node + 1 : 2 * node + 3])]
        )
    return stream(call, plan, payloads, {root: head}, comm.local) | digests


def _gather(call: Call, plan: Plan, payloads: Payloads, root: int) -> Digests:
    comm = call.comm
    if root not in comm.local:
        return relay(call, plan, payloads, [Hop(sender, None, [root]) for sender in payloads])
    near = {sender: sender for sender in payloads if sender in comm.local}
    far = [Hop(sender, sender, []) for sender in payloads if sender not in near]
    return stream(call, plan, payloads, near, [root]) | relay(call, plan, payloads, far)


def _all_gather(call: Call, plan: Plan, payloads: Payloads) -> Digests:
    """Between hosts, round a ring of all ranks."""
    comm = call.comm
    if len(comm.hosts) == 1:
        return stream(call, plan, payloads, {sender: sender for sender in payloads}, comm.local)
    me, size = comm.group_rank, comm.size
    left, right = (me - 1) % size, (me + 1) % size
    hops = [
        Hop(sender, None if sender == me else left, [] if sender == right else [right])
        for step in range(size)
        if (sender := (me - step) % size) in payloads
    ]
    return relay(call, plan, payloads, hops)
