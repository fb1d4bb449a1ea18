"""Adds up the hosts' hashes of each call, on the first rank of its group. Pure."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from commcheck._native import guard as native

AGREED, DIFFERS, CROSSED = "agreed", "differs", "crossed"
_MOST_OPEN = 16384


class Share(NamedTuple):
    """The merged hashes of one host."""

    hashes: Sequence[int]
    ranks: int  # that it stands for
    size: int  # of the group


class HashTally:
    def __init__(self) -> None:
        self._open: dict[int, tuple[Sequence[int], int, list[int]]] = {}

    def is_idle(self) -> bool:
        return not self._open

    def add(self, sender: int, shares: Iterable[Share]) -> dict[int, list[tuple[str, int, int]]]:
        """Returns what to tell each rank: an outcome, and the call's key and required hash."""
        replies: dict[int, list[tuple[str, int, int]]] = {}
        for hashes, ranks, size in shares:
            key, required_hash = hashes[:2]
            findings, senders = 0, [sender]
            if earlier := self._open.pop(key, None):
                findings, hashes = native.merge(earlier[0], hashes)
                ranks, senders = ranks + earlier[1], earlier[2]
                senders.append(sender)
            if findings & native.CROSSED:
                replies.setdefault(sender, []).append((CROSSED, key, required_hash))
            if findings & native.DIFFERS or (ranks >= size and hashes[3]):
                replies.setdefault(sender, []).append((DIFFERS, key, required_hash))
            elif ranks >= size:
                for rank in senders:
                    replies.setdefault(rank, []).append((AGREED, key, required_hash))
            else:
                self._open[key] = hashes, ranks, senders
        if len(self._open) > _MOST_OPEN:
            self._open = dict(list(self._open.items())[-_MOST_OPEN // 2 :])
        return replies
