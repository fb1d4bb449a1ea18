"""Rank 0's side of --pairs: which transfers to make next, and what their results mean. Pure."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from commcheck._base import ranks_by_value
from commcheck._cli.bench.results import End, Member, Pair, PairLink, Pairs

_FIRST_REPEATS = 4
_RETESTS = 3
_RETEST_SECONDS = 0.2
_MOST_REPEATS = 12


class Transfer(NamedTuple):
    sender: int
    receiver: int
    repeats: int


class Receipt(NamedTuple):
    """A receiver's account of a transfer."""

    fastest_seconds: float
    wrong: int | None


def rounds(ends: int) -> list[list[Pair]]:
    """A round-robin tournament: every pair once, and nobody twice in a round."""
    seats = ends + ends % 2
    schedule = []
    for turn in range(seats - 1):
        pairs = [(turn, seats - 1)] + [
            ((turn + step) % (seats - 1), (turn - step) % (seats - 1))
            for step in range(1, seats // 2)
        ]
        schedule.append([pair for pair in pairs if max(pair) < ends])
    return schedule


def usual_link(links: Iterable[PairLink]) -> PairLink:
    """The upper quartile, since one slow host among three spoils two links in three."""
    ordered = sorted(links, key=lambda link: link.bandwidth_gbs)
    return ordered[math.ceil(0.75 * len(ordered)) - 1]


class Survey:
    """Noise only ever slows a transfer down, so a link is judged by its fastest one."""

    def __init__(self, members: list[Member], size_bytes: int, slow_below: float) -> None:
        ranks_by_host = ranks_by_value({member.rank: member.host for member in members})
        if len(ranks_by_host) > 1:
            between, ends = "hosts", [End(name, name, own) for name, own in ranks_by_host.items()]
        else:
            between, ends = "ranks", [End(f"rank {m.rank}", m.host, [m.rank]) for m in members]
        # Every pair uses as many ranks, or their bandwidths could not be compared.
        lanes = min(len(end.ranks) for end in ends)
        self.pairs = Pairs(between, ends, size_bytes, lanes)
        self._slow_below = slow_below
        self._links: dict[Pair, PairLink] = {}
        self._latest: dict[Pair, float] = {}
        self._under_way: dict[Pair, int] = {}

    def transfers(self) -> Iterator[list[Transfer]]:
        """Yields rounds of parallel transfers. `record` takes each one's receipts."""
        first_cycle = not self._links
        schedule = []
        for pairs in rounds(len(self.pairs.ends)):
            schedule += [pairs, [(receiver, sender) for sender, receiver in pairs]]
        for pairs in schedule:
            yield self._start(pairs)
        if first_cycle:
            yield from self._retest(schedule)
        for pair in self._suspects():
            self._links[pair].slow = True

    def record(self, receipts_by_rank: list[Receipt | None]) -> None:
        for pair, repeats in self._under_way.items():
            receivers = self.pairs.ends[pair[1]].ranks[: self.pairs.lanes]
            receipts = [receipt for rank in receivers if (receipt := receipts_by_rank[rank])]
            seconds = max(receipt.fastest_seconds for receipt in receipts)
            if pair not in self._links:
                self._links[pair] = PairLink(*pair)
                self.pairs.links.append(self._links[pair])
            link = self._links[pair]
            self._latest[pair] = self._link_bytes / seconds / 1e9
            link.bandwidth_gbs = max(link.bandwidth_gbs, self._latest[pair])
            link.transfers += repeats
            link.slow = link.slow and self._is_suspect(link)
            if receipts[0].wrong is not None:
                link.wrong = (link.wrong or 0) + sum(receipt.wrong or 0 for receipt in receipts)

    def _retest(self, schedule: list[list[Pair]]) -> Iterator[list[Transfer]]:
        """Gives each suspect more chances, and a usual link the same conditions."""
        usual = usual_link(self.pairs.links)
        self.pairs.usual_gbs = at_first = usual.bandwidth_gbs
        control, control_since = (usual.sender, usual.receiver), 0.0
        for _ in range(_RETESTS):
            suspects = self._suspects()
            if not suspects:
                return
            if len(suspects) <= 4 * len(self.pairs.ends):  # few enough to run one at a time
                turns = [[pair] for pair in suspects]
            else:
                turns = [sorted(set(suspects).intersection(pairs)) for pairs in schedule]
            for pairs in filter(None, turns):
                yield self._start(pairs)
            yield self._start([control])
            control_since = max(control_since, self._latest[control])
        self.pairs.usual_gbs = min(at_first, control_since)

    def _suspects(self) -> list[Pair]:
        return [pair for pair, link in self._links.items() if self._is_suspect(link)]

    def _is_suspect(self, link: PairLink) -> bool:
        return link.bandwidth_gbs < self._slow_below * self.pairs.usual_gbs

    def _start(self, pairs: list[Pair]) -> list[Transfer]:
        self._under_way = {pair: self._repeats(pair) for pair in pairs}
        ends = self.pairs.ends
        return [
            Transfer(ends[sender].ranks[index], ends[receiver].ranks[index], repeats)
            for (sender, receiver), repeats in self._under_way.items()
            for index in range(self.pairs.lanes)
        ]

    def _repeats(self, pair: Pair) -> int:
        if pair not in self._links:
            return _FIRST_REPEATS
        fitting = _RETEST_SECONDS * self._links[pair].bandwidth_gbs * 1e9 / self._link_bytes
        return min(max(int(fitting), 1), _MOST_REPEATS)

    @property
    def _link_bytes(self) -> int:
        return self.pairs.size_bytes * self.pairs.lanes
