"""What a call carries, in the program's own names. Pure."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

from commcheck._base import clip

PARAMETERS, METRIC, OBJECT, KEY, PLACE = "parameters", "metric", "object", "key", "place"

NAMED, BINDING = 1 << 63, 1 << 62  # as in csrc/host/guard_ledger.h
_MOST_PACKED = 256

_WRAPPERS = re.compile(r"^(module\.)+|\b_(orig_mod|(checkpoint|fsdp)_wrapped_module)\.")


class Part(NamedTuple):
    """The elements of a flat tensor that hold one parameter or buffer, or its shard."""

    name: str
    start: int
    stop: int


@dataclasses.dataclass(frozen=True, eq=False)
class Label:
    kind: str
    names: tuple[str, ...]
    scope: int = 0  # a hash of all names that are wrapped together with these, in any order
    parts: tuple[Part, ...] = ()  # empty if the ranges are unknown
    period: int = 0  # if the parts repeat, once for each rank's shard
    whole: int = 0  # a hash of the model's names, with those that are frozen or ignored

    @functools.cached_property
    def hash(self) -> int:
        return zlib.crc32(ascii(self.names).encode()) >> 2

    @functools.cached_property
    def text(self) -> str:
        first, *others = (clip(name, 80) for name in self.names)
        if len(others) > 2:
            return f"{first}, {others[0]} and {len(others) - 1} more"
        return ", ".join([first, *others])

    def word(self, source: int) -> int:
        """As the ranks compare it. `source` is a hash of the call's line."""
        flags, lower = (NAMED | BINDING, self.scope) if self.scope else (NAMED, source)
        return flags | self.hash << 32 | lower

    def pack(self, in_full: bool) -> dict[str, Any]:
        names = [clip(name, 120) for name in self.names[: _MOST_PACKED * in_full]]
        facts = {"kind": self.kind, "hash": self.hash, "scope": self.scope, "whole": self.whole}
        return facts | {"text": self.text, "names": names}

    def name_at(self, index: int) -> str:
        """The parameter or buffer at an index of the flat tensor. Empty for padding."""
        index = index % self.period if self.period else index
        return next((name for name, start, stop in self.parts if start <= index < stop), "")


def end_to_end(sizes: Iterable[tuple[str, int]], start: int = 0) -> tuple[Part, ...]:
    """A size without a name is padding."""
    sizes = list(sizes)
    starts = itertools.accumulate((size for _, size in sizes), initial=start)
    return tuple(
        Part(unwrapped(name), at, at + size)
        for (name, size), at in zip(sizes, starts, strict=False)
        if name
    )


def of_parts(parts: tuple[Part, ...], scope: int, period: int = 0, whole: int = 0) -> Label | None:
    names = tuple(part.name for part in parts)
    return Label(PARAMETERS, names, scope, parts, period, whole) if names else None


@functools.lru_cache(maxsize=4096)
def named(kind: str, name: str) -> Label:
    return Label(kind, (name,))


def unwrapped(name: str) -> str:
    """Ranks may compile or checkpoint different parts of one model."""
    return _WRAPPERS.sub("", name)


def scope_of(names: Iterable[str]) -> int:
    return zlib.crc32(ascii(sorted(map(unwrapped, names))).encode()) | 1
