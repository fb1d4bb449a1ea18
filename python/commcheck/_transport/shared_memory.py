"""Hops between the ranks of one host, copied and checksummed in one pass."""

from collections.abc import Callable

from commcheck._comm import Call, Communicator
from commcheck._native.host import Stream
from commcheck._transport.interface import Digests, Hop, Transport


class SharedMemoryTransport(Transport):
    """A hop has an origin or targets, never both."""

    def run(self) -> Digests:
        comm, plan = self.call.comm, self.plan
        assert comm.rounds.host is not None
        channels = [
            (
                *members_of(comm, hop),
                hop.move.receivers.start + 1 if plan.sliced else 0,
                hop.buffer.parts,
                plan.chunk_size(hop.move),
            )
            for hop in self.hops
        ]
        stream = Stream(comm.rounds.host, channels)
        move_on_host(self.call, stream.pump)
        return {hop.move: row for hop, row in zip(self.hops, stream.digests(), strict=True)}


def members_of(comm: Communicator, hop: Hop) -> tuple[int, list[int]]:
    """The hop's writer and its readers, by their places on the host."""
    me, member = comm.group_rank, comm.local.index
    writer = member(me if hop.origin is None else hop.origin)
    return writer, [member(target) for target in hop.targets if target != me]


def move_on_host(call: Call, pump: Callable[[float], bool]) -> None:
    call.move("moving data through shared memory", pump)
