"""Sizes and durations as people type them."""

import re
from fractions import Fraction

_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})(?:e[+-]?\d{1,2})?"
_TERM = re.compile(rf"\s*\+?({_NUMBER})\s*([a-z]*)\s*", re.ASCII)

_BYTES = {"": 1, "b": 1, "byte": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {
    unit: seconds
    for seconds, units in {
        0.001: "ms msec millisecond milliseconds",
        1.0: "s sec secs second seconds",
        60.0: "m min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86400.0: "d day days",
    }.items()
    for unit in units.split()
}


def parse_size(text: str) -> int:
    """Bytes in `4096`, `8k`, `1.5M`, `8MB` or `8 MiB`. Every prefix is a power of 1,024."""
    try:
        (number, unit), *rest = _terms(text)
        if rest:
            raise ValueError("it holds more than one number")
        if unit not in _BYTES:
            raise ValueError(f"the unit {unit!r} is not B, K, M, G or T")
        if _BYTES[unit] == 1 and number.denominator != 1:
            raise ValueError("it is not a whole number of bytes")
    except ValueError as cause:
        raise ValueError(f"{text!r} is not a size such as 512, 8K or 1.5G: {cause}") from None
    return int(number * _BYTES[unit])


def parse_duration(text: str) -> float:
    """Seconds in `90`, `500ms`, `10m`, `2 hours` or `1h30m`. A bare number counts seconds."""
    try:
        terms = _terms(text)
        for _, unit in terms:
            if not unit and len(terms) > 1:
                raise ValueError("each of its numbers needs a unit")
            if unit and unit not in _SECONDS:
                raise ValueError(f"the unit {unit!r} is not ms, s, m, h or d")
    except ValueError as cause:
        raise ValueError(f"{text!r} is not a duration such as 30s, 10m or 1h30m: {cause}") from None
    return sum(float(number) * _SECONDS[unit or "s"] for number, unit in terms)


def _terms(text: str) -> list[tuple[Fraction, str]]:
    """Splits `1h 30m` into numbers and their units."""
    rest = " ".join(text.lower().split())
    if not rest:
        raise ValueError("it is empty")
    if rest.startswith("-"):
        raise ValueError("it is negative")
    if "," in rest:
        raise ValueError("a comma is ambiguous; write decimals with a point, and group no digits")
    terms = []
    while rest:
        match = _TERM.match(rest)
        if not match:
            raise ValueError(f"expected a number at {rest!r}")
        terms.append((Fraction(match[1]), match[2]))
        rest = rest[match.end() :]
    return terms
