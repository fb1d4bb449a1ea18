"""Digests that are equal for equal values, on every host and with every hash seed."""

import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
from numpy.typing import NDArray

from commcheck._ops.values.display import name_key, name_path
from commcheck._ops.values.node import Fields, Keyed, Node
from commcheck._ops.values.objects import DICT_KINDS, take_apart
from commcheck._ops.values.scalars import SPELLINGS, hash_bytes
from commcheck._torch import sharding

ROW = 4  # the 64-bit words of an entry's hash

_CHUNK = 4096
_WORTH_KEEPING = 16  # nodes
_MOST_VISITS = 2000


class Digester:
    """Holds little more than the path to the value at hand, however large the whole is."""

    def __init__(self, strict: bool, layout: str = "") -> None:
        """Of sharded tensors it reads only the values of those with that `layout`."""
        self.layouts: dict[
            str, list[tuple[int, ...]]
        ] = {}  # with the positions of this rank's parts
        self._layout = layout
        self.strict = strict
        self.dict_kinds = [0] * len(DICT_KINDS)  # how many of each it has met
        self._levels: dict[int, int] = {}  # of the values on the path, by id
        self._entered: list[Any] = []
        self._known: dict[int, tuple[Any, str]] = {}  # the value keeps its id from being reused
        self._visits: dict[int, tuple[Any, int]] = {}
        self._nodes = 0
        self._highest = 0  # the level nearest the root that a cycle has led back to

    def digest(self, value: Any) -> str:
        """One line. For a scalar it is the spelling."""
        if (spell := SPELLINGS.get(type(value))) is not None:
            return spell(value)
        key, level = id(value), len(self._levels)
        if key in self._levels:
            self._highest = min(self._highest, self._levels[key])
            return f"the value {level - self._levels[key]} levels up"
        if key in self._known:
            return self._known[key][1]
        nodes, highest = self._nodes, self._highest
        self._nodes, self._highest, self._levels[key] = nodes + 1, level, level
        try:
            summary, children = self.node(value)
            digest = f"#{hash_bytes(f'{summary!a}{self._of_children(children)}'.encode())}"
            if self._highest >= level:
                if self._nodes - nodes >= _WORTH_KEEPING:
                    self._known[key] = value, digest
            else:
                self._count_visit(value)
        except UncomparableError:
            raise
        except Exception as error:
            raise UncomparableError(error) from error
        finally:
            del self._levels[key]
            self._highest = min(self._highest, highest)
        return digest

    def node(self, value: Any) -> Node:
        if type(value) in DICT_KINDS:
            self.dict_kinds[DICT_KINDS.index(type(value))] += 1
        if sharding.is_dtensor(value):
            value = sharding.shard_of(value)
        return (
            self._of_shard(value)
            if type(value) is sharding.LocalPart
            else take_apart(value, self.strict)
        )

    def _of_shard(self, shard: sharding.LocalPart) -> Node:
        positions = self.layouts.setdefault(shard.layout, [])
        if shard.position is not None and shard.position not in positions:
            bisect.insort(positions, shard.position)
        summary = f"{shard.whole}, {shard.layout}"
        if shard.layout != self._layout or shard.position is None:
            return Node(summary)
        # Frameworks hang their own state on it.
        return Node(f"{summary}, part {self.digest(shard.values.detach())[:9]}")

    def enter(self, value: Any) -> None:
        """Gives the values inside `value` the digests that they have as a part of it."""
        self._levels[id(value)] = len(self._levels)
        self._entered.append(value)

    def is_entered(self, value: Any) -> bool:
        return id(value) in self._levels

    def of_sequence(self, items: Iterable[Any]) -> str:
        whole = hashlib.blake2b(digest_size=16)
        for number, chunk in enumerate(_chunks(items)):
            lines = self._of_each(chunk, functools.partial(_name_index, number * _CHUNK))
            whole.update(("\n".join(lines) + "\n").encode())
        return whole.hexdigest()

    def of_entries(self, children: Keyed) -> Iterator[tuple[list[str], NDArray[np.uint64]]]:
        """In chunks: each key's digest, and a row for its entry. Rows add up alike in any order."""
        for keys, items in zip(_chunks(children), _chunks(items_of(children)), strict=False):
            step = functools.partial(_name_entry, children, keys)
            names = self._of_each(keys, step)
            pairs = zip(names, self._of_each(items, step), strict=True)
            hashes = [hashlib.blake2s(f"{name}\n{item}".encode()).digest() for name, item in pairs]
            yield names, np.frombuffer(b"".join(hashes), "<u8").reshape(-1, ROW)

    def _of_children(self, children: Any) -> str:
        if children is None:
            return ""
        if type(children) not in (list, tuple) and isinstance(children, Mapping | Set):
            total = np.zeros(ROW, "<u8")
            for _, rows in self.of_entries(children):
                total += rows.sum(0)
            return total.tobytes().hex()
        return self.of_sequence(children)

    def _of_each(self, chunk: list[Any], step: Callable[[int], str]) -> list[str]:
        """`step` names the item at a position, should it be refused."""
        kinds = set(map(type, chunk))
        if len(kinds) == 1 and (spell := SPELLINGS.get(kinds.pop())):
            return list(map(spell, chunk))
        digests: list[str] = []
        try:
            for item in chunk:
                digests.append(self.digest(item))
        except UncomparableError as error:
            error.steps.append(step(len(digests)))
            raise
        return digests

    def _count_visit(self, value: Any) -> None:
        """A value on a cycle has a digest for each path to it, and those can be countless."""
        visits = self._visits.get(id(value), (value, 0))[1] + 1
        self._visits[id(value)] = value, visits
        if visits > _MOST_VISITS:
            raise TypeError("its parts refer to each other in too many cycles")


class UncomparableError(TypeError):
    def __init__(self, cause: Exception) -> None:
        self.reason = "it is nested too deeply" if isinstance(cause, RecursionError) else str(cause)
        self.steps: list[str] = []  # innermost first

    def __str__(self) -> str:
        path = name_path("".join(reversed(self.steps)))
        return f"cannot compare {path if len(path) < 150 else path[:150] + '...'}: {self.reason}"


def items_of(children: Keyed) -> Iterable[Any]:
    if isinstance(children, Mapping):
        return children.values()
    return itertools.repeat("present", len(children))


def name_step(children: Any, key: Any) -> str:
    return str(key) if type(children) is Fields else f"[{name_key(key)}]"


def _name_entry(children: Keyed, keys: list[Any], position: int) -> str:
    return name_step(children, keys[position])


def _name_index(start: int, position: int) -> str:
    return f"[{start + position}]"


def _chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    rest = iter(items)
    while chunk := list(itertools.islice(rest, _CHUNK)):
        yield chunk
