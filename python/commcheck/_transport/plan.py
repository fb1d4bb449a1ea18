"""Who sends which bytes to whom. Ranks are group ranks.

A rank lists only the moves that it takes part in, so its plan never grows faster than the group.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

CollectiveName: TypeAlias = Literal["broadcast", "gather", "all_gather", "scatter", "all_to_all"]

_SMALLEST_CHUNK = 64 << 10
# Bounds that let a move's digests fit a record, and those of all senders one verdict.
_MOST_CHUNKS_EACH = 256
_MOST_CHUNKS = 8192


class Move(NamedTuple):
    """It is never empty, and no two moves of a plan go from one rank to the same other."""

    sender: int
    receivers: range  # one other rank, or the whole group
    slice: range  # of the sender's bytes; a receiver needs only its length

    @property
    def size(self) -> int:
        return len(self.slice)


class Plan(NamedTuple):
    moves: Sequence[Move]
    # The same on all ranks:
    collective: CollectiveName  # the backend's that has these moves
    root: int | None
    width: int  # the most moves that one rank can have
    longest: int  # the bytes of the largest move of any rank
    sliced: bool = False  # whether a sender has other bytes for each receiver

    def chunk_size(self, move: Move) -> int:
        """The bytes that one digest covers: a power of two."""
        chunks = max(1, min(_MOST_CHUNKS_EACH, _MOST_CHUNKS // self.width))
        return max(_SMALLEST_CHUNK, 1 << ((len(move.slice) - 1) // chunks).bit_length())


# Programs repeat their calls, and a small call takes little longer than building its plan.
@functools.lru_cache(maxsize=64)
def plan_broadcast(ranks: int, root: int, size: int) -> Plan:
    if not size or ranks == 1:
        return Plan((), "broadcast", root, 1, 0)
    return Plan((Move(root, range(ranks), range(size)),), "broadcast", root, 1, size)


@functools.lru_cache(maxsize=8)
def plan_gather(me: int, root: int | None, sizes: tuple[int, ...]) -> Plan:
    """Each rank's `sizes` bytes go to `root`, or with no root to all."""
    ranks = len(sizes)
    if root is None:
        moves = [Move(s, range(ranks), range(n)) for s, n in enumerate(sizes) if n and ranks > 1]
        return Plan(moves, "all_gather", None, ranks, max(sizes) if moves else 0)
    senders = range(ranks) if me == root else (me,)
    moves = [Move(s, _only(root), range(sizes[s])) for s in senders if sizes[s] and s != root]
    return Plan(moves, "gather", root, ranks, max([0, *sizes[:root], *sizes[root + 1 :]]))


def plan_scatter(me: int, root: int, sizes: Sequence[int]) -> Plan:
    """The root's bytes are cut into `sizes`, one slice for each rank."""
    moves = [move for move in _slices(root, sizes) if me == root or me in move.receivers]
    longest = max([0, *sizes[:root], *sizes[root + 1 :]])
    return Plan(moves, "scatter", root, len(sizes), longest, sliced=True)


def plan_all_to_all(me: int, sent: Sequence[int], received: Sequence[int], longest: int) -> Plan:
    """Each rank cuts its bytes into `sent`. All must agree on `longest`, a bound on every slice."""
    incoming = [Move(s, _only(me), range(n)) for s, n in enumerate(received) if n and s != me]
    return Plan(_slices(me, sent) + incoming, "all_to_all", None, len(sent), longest, sliced=True)


def _slices(sender: int, sizes: Sequence[int]) -> list[Move]:
    """From the next rank on, so that senders do not all start with the same receiver."""
    starts, ranks = [0, *itertools.accumulate(sizes)], len(sizes)
    receivers = [*range(sender + 1, ranks), *range(sender)]
    return [Move(sender, _only(r), range(starts[r], starts[r + 1])) for r in receivers if sizes[r]]


def _only(rank: int) -> range:
    return range(rank, rank + 1)
