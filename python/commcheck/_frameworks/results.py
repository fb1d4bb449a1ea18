"""Results that `DistributedSampler` spread over the ranks, back in the data set's order."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from commcheck import _clock
from commcheck._agreement import EVERYBODY, Call, odd_ones_out
from commcheck._collectives.pickling import dump, load
from commcheck._errors import MismatchError
from commcheck._settings import Timeout
from commcheck._transfer import gather_messages
from commcheck._wording import message, name_ranks, table_of

T = TypeVar("T")

_MOST_ROWS = 20


def collect_results(
    part: Iterable[T],
    size: int,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> list[T] | None:
    """Returns the `size` results of all ranks on the group's first rank, and None elsewhere.

    `part` has one result for each sample that `DistributedSampler` gave this rank. The list is in
    the order from which the sampler dealt them, without its padding.
    """
    with Call("collect_results", group, timeout, tag) as call:
        return collect(call, part, size)


def collect(call: Call, part: Iterable[T], size: int, short: bool = False) -> list[T] | None:
    """If any rank says `short`, the ranks may also have fewer than `size` results in all."""
    if isinstance(part, str | bytes | Mapping) or not isinstance(part, Iterable):
        raise TypeError(f"part must be a list of results, not {type(part).__name__}")
    if isinstance(size, bool) or not hasattr(size, "__index__"):
        raise TypeError(f"size must be an integer, not {type(size).__name__}")
    if (size := operator.index(size)) < 0:
        raise ValueError(f"size must not be negative, but is {size}")
    own = list(part)
    call.started = _clock.now()  # a generator does the whole evaluation, which is no waiting
    session = call.session
    notes = call.agree(0, None, None, b"%d %d %d" % (len(own), size, short), EVERYBODY)
    counts, sizes, shorts = zip(*(map(int, note.split()) for note in notes), strict=True)
    if len(set(sizes)) > 1:
        call.fail(_different_sizes(call, sizes))
    if not (any(shorts) and sum(counts) <= size):
        # Every rank has read the whole data set. Interleaving would repeat its first samples.
        unsharded = not any(shorts) and min(size, session.size) > 1 and set(counts) == {size}
        if sum(counts) < size or unsharded or list(counts) != _dealt(sum(counts), session.size):
            call.fail(_wrong_counts(call, counts, size))
        del own[_dealt(size, session.size)[session.place] :]

    messages = gather_messages(call, 0, dump(own if session.place else None))
    parts = [own]
    while messages and messages[1:]:
        parts.append(load(messages.pop(1)))  # each is freed before the next is unpickled
    call.step("unpickle")
    if session.place:
        return None
    gap: Any = object()
    rows = itertools.zip_longest(*parts, fillvalue=gap)
    return [result for row in rows for result in row if result is not gap]


def _dealt(total: int, ranks: int) -> list[int]:
    """How many each rank gets when `total` samples are dealt in turn."""
    return [len(range(place, total, ranks)) for place in range(ranks)]


def _different_sizes(call: Call, sizes: Sequence[int]) -> MismatchError:
    ranks = call.session.ranks
    facts = {rank: f"size={size}" for rank, size in zip(ranks, sizes, strict=True)}
    odd = odd_ones_out(facts, ranks[0])
    headline = f"{call.title}: the size differs on {name_ranks(odd)}"
    return MismatchError(message(headline, table_of(facts)), odd)


def _wrong_counts(call: Call, counts: Sequence[int], size: int) -> MismatchError:
    ranks = call.session.ranks
    shares = _dealt(size, len(ranks))
    rows = list(zip(ranks, counts, shares, strict=True))
    if blamed := [rank for rank, count, share in rows if count < share]:
        problem = f"results are missing on {name_ranks(blamed)}"
    else:
        blamed = [rank for rank, count, _ in rows if count > shares[0]]
        if len(blamed) in (0, len(ranks)):
            blamed = odd_ones_out(dict(zip(ranks, counts, strict=True)), ranks[0]) or blamed
        problem = f"the count of {name_ranks(blamed)} fits no interleaving"
    facts = {
        rank: f"{count} result{'s' * (count != 1)}, for a share of {share}"
        for rank, count, share in rows
    }
    lines = [
        *table_of(facts, _MOST_ROWS),
        "  Each rank must pass one result for each sample that DistributedSampler gave it.",
        "  With one result a batch, drop_last or another way of sharding, use safe_gather_object.",
    ]
    headline = f"{call.title}: {problem} ({sum(counts)} in all, size={size})"
    return MismatchError(message(headline, lines), blamed)
