"""mmengine's way to collect results: given only a size, it takes them as dealt in turn."""

import itertools
import operator
from collections.abc import Mapping
from typing import Any

from commcheck._base import MismatchError, message, name_ranks, table_of
from commcheck._comm import Call
from commcheck._ops import as_list, gather_parts
from commcheck._protocol import EVERYBODY, differs_on, odd_ones_out, write_mismatch

_MOST_ROWS = 20


def collect_in_turn(call: Call, part: Any, size: int, short: bool) -> list[Any] | None:
    """If any rank says `short`, the ranks may also have fewer than `size` results in all."""
    if (size := operator.index(size)) < 0:
        raise ValueError(f"size must not be negative, but is {size}")
    own, comm = as_list(part), call.comm
    notes = call.agree(0, None, None, b"%d %d %d" % (len(own), size, short), EVERYBODY)
    counts, sizes, shorts = zip(*(map(int, note.split()) for note in notes), strict=True)
    if len(set(sizes)) > 1:
        facts = {rank: f"size={size}" for rank, size in zip(comm.ranks, sizes, strict=True)}
        odd = odd_ones_out(facts, comm.ranks[0])
        text = write_mismatch(call.title, differs_on(odd, "size"), table_of(facts), facts)
        call.fail(MismatchError(text, odd))
    if not (any(shorts) and sum(counts) <= size):
        shares = _shares(size, comm.size)
        if not all(low <= count <= shares[0] for low, count in zip(shares, counts, strict=True)):
            call.fail(wrong_counts(call.title, dict(zip(comm.ranks, counts, strict=True)), size))
        del own[shares[comm.group_rank] :]

    if (parts := gather_parts(call, own)) is None:
        return None
    gap = object()
    rows = itertools.zip_longest(*parts, fillvalue=gap)
    return [result for row in rows for result in row if result is not gap]


def wrong_counts(title: str, counts: Mapping[int, int], size: int) -> MismatchError:
    shares = dict(zip(counts, _shares(size, len(counts)), strict=True))
    padded = max(shares.values())
    if blamed := [rank for rank, count in counts.items() if count < shares[rank]]:
        problem = f"results are missing on {name_ranks(blamed)}"
    else:
        blamed = [rank for rank, count in counts.items() if count > padded]
        problem = f"more results than the sampler's padding explains on {name_ranks(blamed)}"
    facts = {
        rank: f"{count} result{'s' * (count != 1)}, for a share of {shares[rank]}"
        for rank, count in counts.items()
    }
    lines = [
        *table_of(facts, _MOST_ROWS),
        "  Each rank must pass one result for each sample that DefaultSampler gave it.",
        "  For another way of sharding, use commcheck.collect_results(part, loader).",
    ]
    headline = f"{title}: {problem} ({sum(counts.values())} in all, size={size})"
    return MismatchError(message(headline, lines), blamed)


def _shares(total: int, ranks: int) -> list[int]:
    """How many each rank gets when `total` samples are dealt in turn, without padding."""
    return [len(range(group_rank, total, ranks)) for group_rank in range(ranks)]
