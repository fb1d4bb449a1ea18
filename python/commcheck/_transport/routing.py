"""Splits a plan between shared memory and the links between hosts."""

from commcheck._comm import Call
from commcheck._rounds import LinkRounds, Topology
from commcheck._transport.gloo import GlooTransport
from commcheck._transport.interface import Digests, Hop, Transport
from commcheck._transport.links import LinkTransport
from commcheck._transport.plan import Plan
from commcheck._transport.shared_memory import SharedMemoryTransport

# Bulk stays on the user's backend, whose network may be far faster.
_MOST_IN_MESH = 16 << 20  # bytes of one move
_MOST_IN_TREE = 1 << 20  # bytes of all moves, which a leader sends to each of its neighbours


def links_for(call: Call, plan: Plan) -> Topology | None:
    """The links that can carry the plan. All ranks get the same answer."""
    rounds = call.comm.rounds
    if type(rounds) is not LinkRounds or not rounds.has_links:
        return None
    if rounds.topology.is_mesh:
        fits = plan.longest <= _MOST_IN_MESH
    else:
        to_all = plan.collective in ("broadcast", "all_gather")
        fits = to_all and plan.longest * plan.width <= _MOST_IN_TREE
    return rounds.topology if fits else None


class HostTransport(Transport):
    """Host memory, wherever the ranks are."""

    def run(self) -> Digests:
        if len(self.call.comm.hosts) == 1 or not self.hops:
            return self._on_host(list(self.hops))
        self._links = links_for(self.call, self.plan)
        if self._links and not self._links.is_mesh:
            return self._along_the_links(self._links)
        if self.plan.collective == "broadcast":
            return self._down_a_tree(*self.hops)
        if self.plan.collective == "all_gather":
            return self._round_a_ring()
        local = set(self.call.comm.local)
        near: list[Hop] = []
        far: list[Hop] = []
        for hop in self.hops:
            peer = hop.targets[0] if hop.origin is None else hop.origin
            (near if peer in local else far).append(hop)
        return self._on_host(near) | self._between_hosts(far)

    def _on_host(self, hops: list[Hop]) -> Digests:
        return SharedMemoryTransport(self.call, self.plan, hops).run() if hops else {}

    def _between_hosts(self, hops: list[Hop]) -> Digests:
        transport = LinkTransport if self._links else GlooTransport
        return transport(self.call, self.plan, hops).run() if hops else {}

    def _along_the_links(self, tree: Topology) -> Digests:
        """Each payload spreads from its sender, wherever in the tree that is."""
        me, rounds, hops = self.call.comm.group_rank, self.call.comm.rounds, []
        assert isinstance(rounds, LinkRounds)
        for move, buffer, _, _ in self.hops:
            origin = None if move.sender == me else tree.toward(me, move.sender)
            hops.append(Hop(move, buffer, origin, [p for p in rounds.peers if p != origin]))
        return self._between_hosts(hops)

    def _down_a_tree(self, hop: Hop) -> Digests:
        """A binary tree of one rank a host. Each of those then serves its own host."""
        comm, (move, buffer, _, _) = self.call.comm, hop
        root = move.sender
        head = root if root in comm.local else comm.local[0]
        if comm.group_rank != head:
            return self._on_host([Hop(move, buffer, head, ())])
        heads = [root, *(ranks[0] for ranks in comm.hosts if root not in ranks)]
        node = heads.index(head)
        parent, children = heads[(node - 1) // 2] if node else None, heads[2 * node + 1 :][:2]
        digests = self._between_hosts([Hop(move, buffer, parent, children)])
        if len(comm.local) > 1:
            self._on_host([Hop(move, buffer, None, comm.local)])
        return digests

    def _round_a_ring(self) -> Digests:
        me, size = self.call.comm.group_rank, self.call.comm.size
        left, right = (me - 1) % size, (me + 1) % size
        hops = [
            Hop(move, buffer, None if move.sender == me else left, [right] * (move.sender != right))
            for move, buffer, _, _ in self.hops
        ]
        return self._between_hosts(sorted(hops, key=lambda hop: (me - hop.move.sender) % size))
