"""`collect_results`: one result for each sample, in the data set's order."""

import itertools
from collections.abc import Iterable, Mapping, Set
from typing import Any, TypeVar

from commcheck._base import MismatchError, Timeout, message
from commcheck._comm import Call
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects
from commcheck._ops.pickling.pickler import dump, load
from commcheck._ops.sampling import ShardingError, order_of, shard_of
from commcheck._transport import gather_messages

T = TypeVar("T")

_NO_SIZE = (
    "a size does not tell how samples were dealt to the ranks. Replace collect_results(part, "
    "len(dataset)) with collect_results(part, loader), or pass the sampler or this rank's indices"
)


def collect_results(
    part: Iterable[T],
    dealt_by: Iterable[Any] | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
    size: None = None,
) -> list[T] | None:
    """Returns each sample's result once, in the data set's order, on the group's first rank.

    The other ranks get None. It raises on all ranks if samples are missing, if the ranks were not
    sharded, or if the order cannot be known.

    Args:
        part: One result for each sample that this rank was dealt, in the order of dealing.
        dealt_by: The DataLoader or sampler that dealt them, before its next `set_epoch` or pass,
            or else their indices in the data set.
        size: Refused, with the way to upgrade.
    """
    # The program's own code runs before the call: it may make checked calls, and is no waiting.
    failures: list[BaseException] = []
    try:
        if size is not None or _is_number(dealt_by):
            raise TypeError(_NO_SIZE)
        own = as_list(part)
        shard = shard_of(dealt_by, len(own))
    except BaseException as error:
        failures.append(error)

    with Call("collect_results", group, timeout, tag) as call:
        if failures:
            raise failures.pop()
        shards = gather_objects(call, 0, shard)
        order, fault = [], None
        if shards:
            try:
                order = order_of(dict(zip(call.comm.ranks, shards, strict=True)))
            except ShardingError as error:
                fault = message(f"{call.title}: {error.problem}", error.lines), error.ranks
        if fault := broadcast_object(call, 0, fault):
            call.fail(MismatchError(*fault))
        parts = gather_parts(call, own)
    if parts is None:
        return None
    results = list(itertools.chain.from_iterable(parts))
    return [results[position] for position in order]


def as_list(part: Iterable[T]) -> list[T]:
    if isinstance(part, str | bytes | Mapping | Set) or not isinstance(part, Iterable):
        raise TypeError(f"part must be a list of results, not {type(part).__name__}")
    return list(part)


def gather_parts(call: Call, own: list[T]) -> list[list[T]] | None:
    """Every rank's list, on the group's first rank. Its own is not copied."""
    first = call.comm.group_rank == 0
    messages = gather_messages(call, 0, dump(None if first else own))
    parts = [own]
    while messages and messages[1:]:
        parts.append(load(messages.pop(1)))  # each is freed before the next is unpickled
    call.step("unpickle")
    return parts if first else None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "ndim", None) == 0
