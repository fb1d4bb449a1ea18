"""Hops between hosts, on the group's own TCP links."""

from collections.abc import Callable

from commcheck._base import name_exception
from commcheck._comm import Call, Communicator, TransferFailed
from commcheck._native.links import Flow
from commcheck._rounds import LinkRounds
from commcheck._transport.gloo import describe_hops
from commcheck._transport.interface import Digests, Hop, Transport


class LinkTransport(Transport):
    """Both ends of a link must list its hops in the same order."""

    def run(self) -> Digests:
        comm, chunk_size = self.call.comm, self.plan.chunk_size
        flow = Flow([(*sockets_of(comm, h), h.buffer.parts, chunk_size(h.move)) for h in self.hops])
        move_on_links(self.call, describe_hops(comm.ranks, self.hops), flow.pump)
        return {hop.move: row for hop, row in zip(self.hops, flow.digests(), strict=True)}


def sockets_of(comm: Communicator, hop: Hop) -> tuple[int, list[int]]:
    """The descriptors of the hop's origin, or -1, and of its targets."""
    assert isinstance(comm.rounds, LinkRounds)
    peers = comm.rounds.peers
    origin = -1 if hop.origin is None else peers[hop.origin].fileno()
    return origin, [peers[target].fileno() for target in hop.targets]


def move_on_links(call: Call, part: str, pump: Callable[[float], bool]) -> None:
    def finished(seconds: float) -> bool:
        try:
            return pump(seconds)
        except OSError as error:
            raise TransferFailed(name_exception(error)) from None

    call.move(part, finished)
