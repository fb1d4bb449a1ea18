"""Tells a bad host from a bad link. Pure."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from commcheck._cli.bench.findings import BenchFinding
from commcheck._cli.bench.results import Pair, PairLink, Pairs
from commcheck._cli.numbers import count_of, format_number


def blame(pairs: Pairs) -> list[BenchFinding]:
    """Corruption is never noise, so two bad peers convict a host; slowness takes a majority."""
    corrupt = [link for link in pairs.links if link.wrong]
    slow = [link for link in pairs.links if link.slow]
    return _explain(pairs, "corrupting", corrupt, 0.0) + _explain(pairs, "slow", slow, 0.5)


def _explain(pairs: Pairs, fault: str, bad: list[PairLink], share: float) -> list[BenchFinding]:
    found = []
    remaining = len(pairs.ends)
    while bad:
        peers = defaultdict(set)
        for link in bad:
            peers[link.sender].add(link.receiver)
            peers[link.receiver].add(link.sender)
        most = max(map(len, peers.values()))
        if most < 2 or most <= share * (remaining - 1):
            break
        culprits = sorted(end for end in peers if len(peers[end]) == most)
        for end in culprits:
            own = [link for link in bad if end in (link.sender, link.receiver)]
            found.append(_bad_end(pairs, fault, end, own, most))
        bad = [link for link in bad if not {link.sender, link.receiver} & set(culprits)]
        remaining -= len(culprits)
    by_pair = defaultdict(list)
    for link in bad:
        by_pair[min(link.sender, link.receiver), max(link.sender, link.receiver)].append(link)
    return found + [_bad_link(pairs, fault, pair, own) for pair, own in sorted(by_pair.items())]


def _bad_end(pairs: Pairs, fault: str, end: int, links: list[PairLink], peers: int) -> BenchFinding:
    ways = {"sending" if link.sender == end else "receiving" for link in links}
    name = pairs.ends[end].name
    message = (
        f"{fault} {f'host {name}' if pairs.between == 'hosts' else name}: "
        f"{_evidence(pairs, fault, links)} when {' and '.join(sorted(ways, reverse=True))}, "
        f"with {peers} of its {len(pairs.ends) - 1} peers"
    )
    return _finding(pairs, f"{fault}_{pairs.between[:-1]}", message, [end])


def _bad_link(pairs: Pairs, fault: str, pair: Pair, links: list[PairLink]) -> BenchFinding:
    ends = pair if len(links) == 2 else (links[0].sender, links[0].receiver)
    route = (" <-> " if len(links) == 2 else " -> ").join(pairs.ends[end].name for end in ends)
    message = f"{fault} link {route}: {_evidence(pairs, fault, links)}"
    if len(pairs.ends) == 2:
        message += f"; it takes 3 {pairs.between} to tell the link from one of its ends"
    return _finding(pairs, f"{fault}_link", message, pair)


def _evidence(pairs: Pairs, fault: str, links: list[PairLink]) -> str:
    if fault == "corrupting":
        return count_of(sum(link.wrong or 0 for link in links), "wrong byte")
    bandwidth = statistics.median(link.bandwidth_gbs for link in links)
    return f"{format_number(bandwidth)} GB/s against the usual {format_number(pairs.usual_gbs)}"


def _finding(pairs: Pairs, kind: str, message: str, ends: Sequence[int]) -> BenchFinding:
    ranks = sorted(rank for end in ends for rank in pairs.ends[end].ranks)
    hosts = list(dict.fromkeys(pairs.ends[end].host for end in ends))
    return BenchFinding(kind, message, ranks, hosts)
