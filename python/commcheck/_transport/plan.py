"""Who sends what to whom. Ranks are given by their places in the group."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

# By sender, what this rank sends or receives: lists of flat byte arrays, to be read end to end.
# Both sides of a link have parts of the same sizes.
Payloads: TypeAlias = Mapping[int, list[Any]]
# By sender, the CRC32C of each chunk of its payload, as this rank saw it.
Digests: TypeAlias = dict[int, list[int]]

_SMALLEST_CHUNK = 64 << 10
# Bounds that let every sender's digests fit its record, and all of them one verdict.
_MOST_CHUNKS_EACH = 256
_MOST_CHUNKS = 8192


class Pattern(enum.Enum):
    BROADCAST = enum.auto()
    GATHER = enum.auto()
    ALL_GATHER = enum.auto()


class Plan(NamedTuple):
    pattern: Pattern
    root: int | None
    size: int  # of the group

    def senders(self) -> Sequence[int]:
        if self.pattern is Pattern.BROADCAST and self.root is not None:
            return [self.root]
        return range(self.size)

    def receives(self, group_rank: int) -> bool:
        return self.pattern is not Pattern.GATHER or group_rank == self.root

    def readers(self, sender: int) -> int:
        """How many other ranks get the payload of `sender`."""
        return int(sender != self.root) if self.pattern is Pattern.GATHER else self.size - 1

    def chunk_bytes(self, nbytes: int) -> int:
        """The stretch of a payload that one digest covers: a power of two."""
        chunks = max(1, min(_MOST_CHUNKS_EACH, _MOST_CHUNKS // len(self.senders())))
        return max(_SMALLEST_CHUNK, 1 << ((nbytes - 1) // chunks).bit_length())


def size_of(parts: list[Any]) -> int:
    return sum(map(len, parts))
