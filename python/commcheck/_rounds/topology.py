"""Which ranks have links, and which end of each listens. Pure. Ranks are group ranks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

Addresses: TypeAlias = Sequence[Sequence[str | int]]  # the host and port of each of a listener's

# What a link carries. A round's links can close while those of payloads are in use.
ROUNDS, PAYLOADS = 0, 1

FAN_OUT = 4
MOST_IN_MESH = 16


class Topology:
    """The hosts' leaders form a tree, and each other rank hangs on its leader.

    Rounds use the leaders' part. Payloads use all of it, or in a small group a link for each pair.
    """

    def __init__(self, hosts: Sequence[Sequence[int]], tree_only: bool = False) -> None:
        self.leaders = [each[0] for each in hosts]
        self.parents = {rank: each[0] for each in hosts for rank in each[1:]}
        for index, leader in enumerate(self.leaders[1:]):
            self.parents[leader] = self.leaders[index // FAN_OUT]
        self.size = len(self.parents) + 1
        self.is_mesh = self.size <= MOST_IN_MESH and not tree_only

    def links(self) -> Iterator[tuple[int, int, int]]:
        """The purpose, the lower rank and the higher rank of each."""
        for leader in self.leaders[1:]:
            yield ROUNDS, self.parents[leader], leader
        if self.is_mesh:
            yield from ((PAYLOADS, *pair) for pair in itertools.combinations(range(self.size), 2))
        else:
            yield from ((PAYLOADS, parent, rank) for rank, parent in self.parents.items())

    def toward(self, start: int, goal: int) -> int:
        """The neighbour of `start` in the tree that lies on the way to another rank."""
        while goal > start:  # a parent's rank is lower than its child's
            if self.parents[goal] == start:
                return goal
            goal = self.parents[goal]
        return self.parents[start]

    def needed(self, offered: Mapping[int, Addresses]) -> dict[int, Addresses]:
        """The listeners that some link uses; none if one is missing."""
        ends = {listening_end(low, high, offered) for _, low, high in self.links()}
        return {rank: offered[rank] for rank in sorted(ends)} if ends <= offered.keys() else {}


def listening_end(low: int, high: int, listeners: Mapping[int, Addresses]) -> int:
    """The lower rank, unless only the other can be reached.

    The store's own host often reaches the store by loopback, as with Debian's 127.0.1.1.
    """
    if low not in listeners:
        return high
    if high in listeners and _is_private(listeners[low]) and not _is_private(listeners[high]):
        return high
    return low


def _is_private(addresses: Addresses) -> bool:
    return all(host == "::1" or str(host).startswith("127.") for host, _ in addresses)
