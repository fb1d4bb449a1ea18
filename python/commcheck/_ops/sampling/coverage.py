"""Whether the ranks' shards hold each sample once, apart from padding."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from commcheck._base import name_ranks, ranks_by_value, table_of
from commcheck._ops.sampling.shard import Indices, Shard
from commcheck._protocol import differs_on, note_tie, odd_ones_out

_MOST_ROWS, _MOST_RUNS = 20, 12

_ONE_EACH = "  Each rank must pass one result for each sample that it was dealt, padding included."
_WHY_MISSING = (
    "  drop_last and skipped batches leave samples out, and so do ranks that shuffle with",
    "  different seeds or epochs. For a part of a data set, use a Subset or safe_gather_object.",
)
_HOW_TO_SHARD = (
    "  Give the loader a DistributedSampler, or pass the loader that the framework has prepared.",
    "  Where ranks share a shard on purpose, pass the data-parallel group. Where each has a data",
    "  set of its own, pass its samples' indices in the whole.",
)


class ShardingError(Exception):
    def __init__(self, problem: str, lines: Sequence[str], ranks: Iterable[int]) -> None:
        self.problem, self.lines, self.ranks = problem, lines, list(ranks)


def order_of(shards: Mapping[int, Shard]) -> list[int]:
    """For each sample, where its result is once the ranks' results are joined end to end."""
    dealt = _dealt(shards)
    _check_counts(shards, dealt)
    joined = np.concatenate(list(dealt.values()))
    size = _size(shards)
    if size is None:
        size = int(joined.max(initial=-1)) + 1
    _check_range(dealt, size)

    # Padding is dealt last, so of a sample's results the one from the earliest turn counts.
    turns = np.concatenate([np.arange(len(indices)) for indices in dealt.values()])
    by_turn = np.argsort(turns, kind="stable")
    samples, firsts = np.unique(joined[by_turn], return_index=True)
    order = by_turn[firsts]
    repeated = np.ones(len(joined), bool)
    repeated[order] = False
    ends = np.cumsum([len(indices) for indices in dealt.values()])
    repeats = dict(zip(dealt, np.split(repeated, ends[:-1]), strict=True))

    problems, advice, blamed = [], list[str](), set[int]()
    if len(samples) < size:
        edges = np.concatenate([[-1], samples, [size]])
        gaps = np.flatnonzero(np.diff(edges) > 1)
        missing = _name_runs(edges[gaps] + 1, edges[gaps + 1] - 1)
        problems.append(f"results are missing: no rank was dealt {missing} of {size}")
        advice += _WHY_MISSING
        blamed.update(dealt)
    if not _is_padding(list(shards.values()), list(dealt.values()), list(repeats.values())):
        twice = joined[repeated]
        problems.append(f"ranks were not sharded: {_name_samples(twice)} came more than once")
        advice = [*_HOW_TO_SHARD, *advice]
        blamed.update(rank for rank, indices in dealt.items() if np.isin(indices, twice).any())
    if problems:
        facts = {rank: f"dealt {_name_samples(indices)}" for rank, indices in dealt.items()}
        raise ShardingError("; ".join(problems), [*table_of(facts), *advice], blamed)
    positions: list[int] = order.tolist()
    return positions


def _dealt(shards: Mapping[int, Shard]) -> dict[int, Indices]:
    dispatched = {rank: own for shard in shards.values() for rank, own in shard.dispatched.items()}
    dealt = dispatched | {
        rank: shard.indices for rank, shard in shards.items() if shard.indices is not None
    }
    if unknown := shards.keys() - dealt.keys():
        problem = f"the rank that dispatched the samples of {name_ranks(unknown)} passed no loader"
        raise ShardingError(problem, ["  Every rank of the job must pass its loader."], unknown)
    return {rank: dealt[rank] for rank in shards}


def _size(shards: Mapping[int, Shard]) -> int | None:
    sizes = {rank: shard.size for rank, shard in shards.items() if shard.size is not None}
    if len(ranks_by_value(sizes)) > 1:
        odd = odd_ones_out(sizes)
        lines = table_of({rank: f"{size} samples" for rank, size in sizes.items()})
        problem = differs_on(odd, "size of the data set")
        raise ShardingError(problem, [*lines, *note_tie(sizes), *_HOW_TO_SHARD], odd)
    return next(iter(sizes.values()), None)


def _check_counts(shards: Mapping[int, Shard], dealt: Mapping[int, Indices]) -> None:
    counts = {rank: shard.results for rank, shard in shards.items()}
    if not (wrong := [rank for rank, count in counts.items() if count != len(dealt[rank])]):
        return
    facts = {}
    for rank, count in counts.items():
        facts[rank] = f"{_count(count, 'result')} for {_count(len(dealt[rank]), 'sample')}"
        if len(rest := dealt[rank][count:]):
            facts[rank] += f"; if it stopped early, it lacks {_name_samples(rest)}"
    short = all(counts[rank] < len(dealt[rank]) for rank in wrong)
    problem = "results are missing" if short else "the results do not fit the samples"
    lines = [*table_of(facts, _MOST_ROWS), _ONE_EACH]
    raise ShardingError(f"{problem} on {name_ranks(wrong)}", lines, wrong)


def _check_range(dealt: Mapping[int, Indices], size: int) -> None:
    outside = {rank: own[(own < 0) | (own >= size)] for rank, own in dealt.items()}
    if facts := {rank: _name_samples(own) for rank, own in outside.items() if len(own)}:
        problem = f"indices on {name_ranks(facts)} are outside a data set of {size}"
        raise ShardingError(problem, table_of(facts), facts)


def _is_padding(shards: list[Shard], dealt: list[Indices], repeats: list[np.ndarray]) -> bool:
    """Whether the repeated samples only serve to give all ranks equally many."""
    surplus = sum(int(own.sum()) for own in repeats)
    if surplus <= max(shard.padding for shard in shards):
        return True
    if not any(shard.custom for shard in shards) or len(set(map(len, dealt))) > 1:
        return False
    if surplus < len(shards):
        return True
    tallies = [np.unique(indices, return_counts=True) for indices in dealt]
    if len({samples.tobytes() for samples, _ in tallies}) < len(shards):
        return False  # two ranks have the same samples
    if any(len(times) > 1 and times.min() > 1 for _, times in tallies):
        return False  # a rank has all its samples twice
    at_the_end = all(own[len(own) - own.sum() :].all() for own in repeats)
    return at_the_end or surplus < len(shards) * max(shard.batch_size for shard in shards)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _name_samples(indices: Indices) -> str:
    if not len(samples := np.unique(indices)):
        return "no samples"
    breaks = np.flatnonzero(np.diff(samples) > 1)
    return _name_runs(samples[np.append(0, breaks + 1)], samples[np.append(breaks, -1)])


def _name_runs(firsts: Indices, lasts: Indices) -> str:
    """`sample 3`, or `samples 0-2, 5`."""
    lengths = lasts - firsts + 1
    runs = zip(firsts[:_MOST_RUNS], lasts[:_MOST_RUNS], strict=True)
    text = ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in runs)
    if more := lengths[_MOST_RUNS:].sum():
        text += f" and {more} more"
    return f"sample {text}" if lengths.sum() == 1 else f"samples {text}"
