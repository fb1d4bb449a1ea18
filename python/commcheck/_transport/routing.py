"""Splits a plan between shared memory and the links between hosts."""

from collections.abc import Sequence
from typing import NamedTuple

from commcheck import _torch
from commcheck._comm import Communicator
from commcheck._rounds import LinkRounds, Topology
from commcheck._transport.gloo import GlooTransport
from commcheck._transport.interface import Digests, Hop, Transport
from commcheck._transport.links import LinkTransport
from commcheck._transport.plan import Plan
from commcheck._transport.shared_memory import SharedMemoryTransport

# Bulk stays on the user's backend if its network is another, which may be far faster.
_MOST_IN_MESH = 16 << 20  # bytes of one move
_MOST_IN_TREE = 1 << 20  # bytes of all moves, which a leader sends to each of its neighbours


class Leg(NamedTuple):
    """The hops that one transport carries. A rank's legs run in turn."""

    transport: type[Transport]
    hops: Sequence[Hop]


class HostTransport(Transport):
    """Host memory, wherever the ranks are."""

    def run(self) -> Digests:
        digests: Digests = {}
        self.call.midway = True  # others wait for bytes, or would leave theirs on a link
        for transport, hops in route(self.call.comm, self.plan, self.hops):
            for move, row in transport(self.call, self.plan, hops).run().items():
                digests.setdefault(move, row)  # as it arrived, not as it was passed on
        self.call.midway = False
        return digests


def links_for(comm: Communicator, plan: Plan) -> Topology | None:
    """The links that can carry the plan. All ranks get the same answer."""
    rounds = comm.rounds
    if type(rounds) is not LinkRounds or not rounds.has_links:
        return None
    if rounds.topology.is_mesh:
        fits = plan.longest <= _MOST_IN_MESH or (
            rounds.on_gloos_network and _torch.backend_names(comm.live_group()).get("cpu") == "gloo"
        )
    else:
        to_all = plan.collective in ("broadcast", "all_gather")
        fits = to_all and plan.longest * plan.width <= _MOST_IN_TREE
    return rounds.topology if fits else None


def route(comm: Communicator, plan: Plan, hops: Sequence[Hop]) -> list[Leg]:
    """The way of hops that go straight from each sender to its receivers."""
    links = links_for(comm, plan)
    between = LinkTransport if links else GlooTransport
    if len(comm.hosts) == 1 or not hops:
        legs = [Leg(SharedMemoryTransport, hops)]
    elif links and not links.is_mesh:
        legs = [Leg(between, _along_the_links(comm, links, hops))]
    elif plan.collective == "broadcast":
        far, near = _down_a_tree(comm, *hops)
        legs = [Leg(between, far), Leg(SharedMemoryTransport, near)]
    elif plan.collective == "all_gather":
        legs = [Leg(between, _round_a_ring(comm, hops))]
    else:
        local, near, far = set(comm.local), [], []
        for hop in hops:
            peer = hop.targets[0] if hop.origin is None else hop.origin
            (near if peer in local else far).append(hop)
        legs = [Leg(SharedMemoryTransport, near), Leg(between, far)]
    return [leg for leg in legs if leg.hops]


def _along_the_links(comm: Communicator, tree: Topology, hops: Sequence[Hop]) -> list[Hop]:
    """Each payload spreads from its sender, wherever in the tree that is."""
    me, rounds, spread = comm.group_rank, comm.rounds, []
    assert isinstance(rounds, LinkRounds)
    for move, buffer, _, _ in hops:
        origin = None if move.sender == me else tree.toward(me, move.sender)
        spread.append(Hop(move, buffer, origin, [p for p in rounds.peers if p != origin]))
    return spread


def _down_a_tree(comm: Communicator, hop: Hop) -> tuple[list[Hop], list[Hop]]:
    """A binary tree of one rank a host. Each of those then serves its own host."""
    move, buffer, _, _ = hop
    root = move.sender
    head = root if root in comm.local else comm.local[0]
    if comm.group_rank != head:
        return [], [Hop(move, buffer, head, ())]
    heads = [root, *(ranks[0] for ranks in comm.hosts if root not in ranks)]
    node = heads.index(head)
    parent, children = heads[(node - 1) // 2] if node else None, heads[2 * node + 1 :][:2]
    on_host = [Hop(move, buffer, None, comm.local)] if len(comm.local) > 1 else []
    return [Hop(move, buffer, parent, children)], on_host


def _round_a_ring(comm: Communicator, hops: Sequence[Hop]) -> list[Hop]:
    me, size = comm.group_rank, comm.size
    left, right = (me - 1) % size, (me + 1) % size
    ring = [
        Hop(move, buffer, None if move.sender == me else left, [right] * (move.sender != right))
        for move, buffer, _, _ in hops
    ]
    return sorted(ring, key=lambda hop: (me - hop.move.sender) % size)
