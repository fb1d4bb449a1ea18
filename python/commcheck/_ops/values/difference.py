"""Finds where values differ. The ranks descend together, and exchange a few digests a level."""

import itertools
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from commcheck._base import MismatchError, clip, name_ranks, table_of
from commcheck._comm import Call
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects
from commcheck._ops.values.arrays import is_array
from commcheck._ops.values.digests import ROW, Digester, items_of, name_step
from commcheck._ops.values.display import name_path, show_elements, show_scalar
from commcheck._ops.values.node import Fields, Keyed, Node
from commcheck._ops.values.scalars import SPELLINGS, hash_bytes
from commcheck._protocol import differs_on, write_mismatch
from commcheck._torch import sharding

_WIDEST = 1024  # digests in one exchange, roughly
_MISSING = Node("missing")


def first_difference(
    call: Call, digester: Digester, value: Any, odd: list[int], among: Collection[int] = ()
) -> MismatchError:
    """All ranks take part, even if only those `among` are compared."""
    ranks, among = call.comm.ranks, among or call.comm.ranks
    search = _Search(call, digester, call.comm.group_ranks[min(set(among).difference(odd))], among)
    own = clip(search.descend(value), 300)
    texts, mores = zip(*gather_objects(call, None, (own, search.more)), strict=True)
    shown = {rank: text for rank, text in zip(ranks, texts, strict=True) if rank in among}
    others = [rank for rank, more in zip(ranks, mores, strict=True) if more]
    advice = [f"  Other entries differ too, on {name_ranks(others)}."] if others else []
    where = f", first at {clip(name_path(search.path), 300)}" if search.path else ""
    cause = differs_on(odd, "value") + where
    return MismatchError(write_mismatch(call.title, cause, table_of(shown), shown, advice), odd)


class _Search:
    def __init__(
        self, call: Call, digester: Digester, reference: int, among: Collection[int]
    ) -> None:
        """`reference` is the group rank of one that is not at fault."""
        self._call, self._digester, self._reference = call, digester, reference
        self._is_compared = call.comm.ranks[call.comm.group_rank] in among
        self.path = ""
        self.more = False  # whether this rank also differs off the path

    def descend(self, value: Any) -> str:
        """Follows the first difference to its end, and describes what this rank has there."""
        while True:
            summary, children = self._node(value)
            own = summary, type(children) is Fields, children is None
            found = gather_objects(self._call, None, (own, len(children or ())))
            kinds, lengths = zip(*found, strict=True)
            if children is None or len(set(kinds)) > 1:
                return summary
            self._digester.enter(value)
            try:
                if isinstance(children, Mapping | Set):
                    value = self._in_entries(children, max(lengths))
                else:
                    value = self._in_sequence(children, max(lengths))
            except _NoDifference:  # such as keys that differ only by identity
                return f"{summary} of {len(children)}"

    def _node(self, value: Any) -> Node:
        if type(value) in SPELLINGS:
            return Node(show_scalar(value, self.path))
        if self._digester.is_entered(value):
            return Node(self._digester.digest(value))
        node = self._digester.node(value)
        if node.children is None and is_array(value) and not sharding.is_dtensor(value):
            return Node(node.summary + show_elements(value))
        return node

    def _in_sequence(self, items: Sequence[Any], length: int) -> Any:
        start, stop = 0, length
        while True:
            width = max(-(-(stop - start) // _WIDEST), 1)
            spans = {
                first: self._digester.of_sequence(items[first : min(first + width, stop)])
                for first in range(start, min(stop, len(items)), width)
            }
            start = self._first(spans)
            stop = min(start + width, stop)
            if width == 1:
                self.path += f"[{start}]"
                return items[start] if start < len(items) else _MISSING

    def _in_entries(self, children: Keyed, length: int) -> Any:
        digest = self._digester.digest
        pairs: Iterable[tuple[Any, Any]] = zip(children, items_of(children), strict=True)
        if (buckets := length // _WIDEST) > 1:
            pairs = itertools.compress(pairs, self._in_first_bucket(children, buckets))
        entries = list(pairs)
        names = [hash_bytes(digest(key).encode()) for key, _ in entries]
        digests = [hash_bytes(digest(item).encode()) for _, item in entries]
        first = self._first(dict(zip(names, digests, strict=True)))
        own = dict(zip(names, entries, strict=True)).get(first)
        steps = gather_objects(self._call, None, own and name_step(children, own[0]))
        self.path += next(step for step in steps if step is not None)
        return own[1] if own else _MISSING

    def _in_first_bucket(self, children: Keyed, buckets: int) -> Iterator[bool]:
        """Sorts the entries into buckets by key. For each, whether its bucket differs first."""
        sums, buckets_of = np.zeros((buckets, ROW), "<u8"), []
        for names, rows in self._digester.of_entries(children):
            buckets_of.append(np.fromiter(map(zlib.crc32, map(str.encode, names)), "u4") % buckets)
            np.add.at(sums, buckets_of[-1], rows)
        first = self._first(dict(enumerate(map(bytes, sums))))
        return itertools.chain.from_iterable((chunk == first).tolist() for chunk in buckets_of)

    def _first(self, own: Mapping[Any, Any]) -> Any:
        """The first key at which any rank differs from the reference."""
        usual = broadcast_object(self._call, self._reference, own)
        own = own if self._is_compared else usual
        keys = enumerate({**usual, **own})
        differing = [(position, key) for position, key in keys if usual.get(key) != own.get(key)]
        firsts = [each for each in gather_objects(self._call, None, differing[:1]) if each]
        if not firsts:
            raise _NoDifference
        ((_, first),) = min(firsts)
        self.more |= any(key != first for _, key in differing)
        return first


class _NoDifference(Exception):
    pass
