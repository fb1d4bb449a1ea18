"""Hops between hosts, on the group's own TCP links."""

from commcheck._base import name_exception
from commcheck._comm import TransferFailed
from commcheck._native.links import Flow
from commcheck._rounds import LinkRounds
from commcheck._transport.gloo import describe_hops
from commcheck._transport.interface import Digests, Transport


class LinkTransport(Transport):
    """Both ends of a link must list its hops in the same order."""

    def run(self) -> Digests:
        rounds, chunk_size = self.call.comm.rounds, self.plan.chunk_size
        assert isinstance(rounds, LinkRounds)
        peers = rounds.peers
        flow = Flow(
            [
                (
                    -1 if origin is None else peers[origin].fileno(),
                    [peers[target].fileno() for target in targets],
                    buffer.parts,
                    chunk_size(move),
                )
                for move, buffer, origin, targets in self.hops
            ]
        )

        def finished(seconds: float) -> bool:
            try:
                return flow.pump(seconds)
            except OSError as error:
                raise TransferFailed(name_exception(error)) from None

        self.call.move(describe_hops(self.call.comm.ranks, self.hops), finished)
        return {hop.move: row for hop, row in zip(self.hops, flow.digests(), strict=True)}
