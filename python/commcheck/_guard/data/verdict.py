"""From the ranks' signed sums of one reduction to what is wrong with it, and where. Pure."""

from __future__ import annotations

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from commcheck._base import clip, message, name_ranks, name_some, table_of
from commcheck._guard.model.label import Label
from commcheck._native import sums
from commcheck._protocol import DAMAGE, Verdict, odd_ones_out, write_mismatch

_BY_CHUNK = ("residuals", "bounds", "checksums")


class SignedSums(NamedTuple):
    """One rank's terms: see csrc/sums/bound.h. The first two are the bits of doubles."""

    residual: int
    tolerance: int
    checksum: int = 0
    residuals: bytes = b""  # empty if the call is no known sum
    bounds: bytes = b""
    checksums: bytes = b""  # empty unless all ranks have the same result
    overflow_bound: float = 0.0
    elements: int = 0
    ranks: int = 0
    label: Label | None = None  # on one rank

    def pack(self) -> dict[str, Any] | None:
        if not self.elements:
            return None
        return {
            **{name: base64.b64encode(getattr(self, name)).decode() for name in _BY_CHUNK},
            "overflow_bound": self.overflow_bound,
            "elements": self.elements,
            "ranks": self.ranks,
            "parts": self.label.parts if self.label else (),
            "period": self.label.period if self.label else 0,
        }


UNKNOWN = SignedSums(0, 0x7FF0_0000_0000_0000)  # an infinite tolerance

Packed = Mapping[str, Any]


def judge_sums(title: str, terms: Mapping[int, Packed], sites: list[str]) -> Verdict | None:
    """`terms` are by rank, and may lack some."""
    rows = list(terms.values())
    if len({each["elements"] for each in rows}) != 1:  # the calls themselves do not match
        return None
    results = {rank: each["checksums"] for rank, each in terms.items() if each["checksums"]}
    if results and (odd := odd_ones_out(results)):
        checksums = _table([terms[rank] for rank in results], "checksums", np.uint32)
        chunks = np.flatnonzero((checksums != checksums[0]).any(0)).tolist()
        cause = (
            f"the result is corrupted: it differs on {name_ranks(odd)} in {_locate(chunks, rows)}"
        )
        firsts = dict(zip(results, checksums[:, chunks[0]], strict=True))
        lines = table_of(
            {rank: f"has checksum {each:08x} there" for rank, each in firsts.items()}, 4
        )
        return Verdict(DAMAGE, (), odd, write_mismatch(title, cause, lines + sites, results))
    if not (wrong := wrong_chunks(rows)):
        return None
    lines = [
        f"  The result is not the sum of the inputs: {next(iter(wrong.values()))}.",
        *sites,
        "  A sum does not show which link, memory or device has changed it.",
    ]
    headline = f"{title}: the sum is corrupted in {_locate(list(wrong), rows)}"
    return Verdict(DAMAGE, (), sorted(terms), message(headline, lines))


def wrong_chunks(terms: Sequence[Packed]) -> dict[int, str]:
    """Each with its evidence. Nothing can be said without all ranks."""
    if len(terms) != terms[0]["ranks"] or not all(each["residuals"] for each in terms):
        return {}
    with np.errstate(all="ignore"):
        bound = _table(terms, "bounds", np.float64).sum(0)
    if not bound.any():
        off = _table(terms, "residuals", np.uint64).sum(0)
        return {int(chunk): "integer sums are exact" for chunk in np.flatnonzero(off)}
    with np.errstate(all="ignore"):
        error = abs(_table(terms, "residuals", np.float64).sum(0))
        ratios = error / bound
    cannot_overflow = bound < min(each["overflow_bound"] for each in terms)
    found = {}
    for chunk in map(int, np.flatnonzero(np.isfinite(bound))):
        if np.isfinite(error[chunk]) and ratios[chunk] > 1:
            found[chunk] = f"the error is {ratios[chunk]:.3g} times what rounding can explain"
        elif not np.isfinite(error[chunk]) and cannot_overflow[chunk]:
            found[chunk] = "the result is not finite, though the inputs are too small to overflow"
    return found


def _table(terms: Sequence[Packed], name: str, dtype: Any) -> Any:
    """A row for each rank, and a column for each chunk."""
    return np.stack([np.frombuffer(base64.b64decode(each[name]), dtype) for each in terms])


def _locate(chunks: Sequence[int], terms: Sequence[Packed]) -> str:
    """`elements 0-4095 of 8192`, and the parameters that lie there."""
    total = terms[0]["elements"]
    size = sums.chunk_size(total)
    ranges: list[tuple[int, int]] = []
    for chunk in chunks:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == chunk * size else chunk * size
        ranges.append((start, min(total, (chunk + 1) * size)))
    text = f"elements {name_some(f'{start}-{stop - 1}' for start, stop in ranges)} of {total}"
    names = [
        clip(name, 80)
        for each in terms
        for start, stop in ranges
        for name, first, end in each["parts"]
        if _meets(start, stop, first, end, each["period"])
    ]
    return f"{text}, which hold {name_some(names, 8)}" if names else text


def _meets(start: int, stop: int, first: int, end: int, period: int) -> bool:
    """Whether a range meets a part, or one of its repetitions."""
    shift = ((start - end) // period + 1) * period if period else 0
    return first < end and first + shift < stop and end + shift > start
