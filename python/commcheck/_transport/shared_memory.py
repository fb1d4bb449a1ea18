"""Hops between the ranks of one host, copied and checksummed in one pass."""

from commcheck._native.host import Stream
from commcheck._transport.interface import Digests, Transport


class SharedMemoryTransport(Transport):
    """A hop has an origin or targets, never both."""

    def run(self) -> Digests:
        comm, plan = self.call.comm, self.plan
        me, member, sliced = comm.group_rank, comm.local.index, plan.sliced
        assert comm.rounds.host is not None
        channels = [
            (
                member(me if origin is None else origin),
                [member(target) for target in targets if target != me],
                move.receivers.start + 1 if sliced else 0,
                buffer.parts,
                plan.chunk_size(move),
            )
            for move, buffer, origin, targets in self.hops
        ]
        stream = Stream(comm.rounds.host, channels)
        self.call.move("moving data through shared memory", stream.pump)
        return {hop.move: row for hop, row in zip(self.hops, stream.digests(), strict=True)}
