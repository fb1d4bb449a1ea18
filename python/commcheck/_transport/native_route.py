"""A plan's way between hosts, in the form in which csrc/calls/route.cpp keeps it."""

from typing import TypeAlias

from commcheck._comm import Communicator
from commcheck._transport.confirmation import weight_of
from commcheck._transport.gloo import describe_hops
from commcheck._transport.interface import Hop
from commcheck._transport.links import LinkTransport, sockets_of
from commcheck._transport.plan import Plan
from commcheck._transport.routing import links_for, route
from commcheck._transport.shared_memory import members_of
from commcheck._transport.transfer import needs_staging

# The sender, the first receiver, the weight, the origin, the targets and the bytes of a chunk.
_Hop: TypeAlias = tuple[int, int, int, int, list[int], int]


def native_route(comm: Communicator, plan: Plan) -> list[tuple[str | None, list[_Hop]]]:
    """Each leg, with this rank's part if it is on links. Empty if the backend is needed."""
    if not links_for(comm, plan) or needs_staging(comm, plan):
        return []
    me, legs = comm.group_rank, []
    direct = [Hop.of(move, me, None) for move in plan.moves]
    for transport, hops in route(comm, plan, direct):
        on_links = transport is LinkTransport
        ends = sockets_of if on_links else members_of
        packed = []
        for hop in hops:
            move = hop.move
            share = move.sender, move.receivers.start, weight_of(move, me)
            packed.append((*share, *ends(comm, hop), plan.chunk_size(move)))
        legs.append((describe_hops(comm.ranks, hops) if on_links else None, packed))
    return legs
