"""What every transport does: it moves bytes, and takes their digests at this rank's end."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from commcheck._comm import Call
from commcheck._transport.plan import Move, Plan

# The CRC32C of each chunk of each move, as this rank saw it.
Digests: TypeAlias = dict[Move, list[int]]
# The round before a transfer. It takes a payload and a source, as `Call.step` does.
Meet: TypeAlias = Callable[[bytes, int], Sequence[bytes]]


class Hop(NamedTuple):
    """This rank's part in a move. A rank that passes bytes on has an origin and targets."""

    move: Move
    buffer: Any  # a Buffer of the transport's kind; in host memory, both ends have equal parts
    origin: int | None
    targets: Sequence[int]  # this rank is skipped

    @classmethod
    def of(cls, move: Move, me: int, buffer: Any) -> "Hop":
        """Straight from the sender to the receivers."""
        if move.sender == me:
            return cls(move, buffer, None, move.receivers)
        return cls(move, buffer, move.sender, ())


class Transport:
    """Serves one transfer. Creating it waits for no other rank, and allocates all that it needs."""

    hint = ""  # for the message of a CorruptionError

    def __init__(self, call: Call, plan: Plan, hops: Sequence[Hop]) -> None:
        self.call, self.plan, self.hops = call, plan, hops

    def run(self) -> Digests:
        """Waits only through `call.move`, so that the deadline and Ctrl-C hold."""
        raise NotImplementedError
