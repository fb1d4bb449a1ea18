"""Splits a plan between shared memory and the links between hosts."""

from commcheck._transport.gloo import GlooTransport
from commcheck._transport.interface import Digests, Hop, Transport
from commcheck._transport.shared_memory import SharedMemoryTransport


class HostTransport(Transport):
    """Host memory, wherever the ranks are."""

    def run(self) -> Digests:
        if len(self.call.comm.hosts) == 1 or not self.hops:
            return self._on_host(list(self.hops))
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
        return GlooTransport(self.call, self.plan, hops).run() if hops else {}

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
