"""Readers of single command-line values."""

import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from commcheck._base import parse_duration
from commcheck._cli import command_line
from commcheck._cli.command_line import explained

_LONGEST_DURATION = 365 * 86400
# Case matters here: B is a byte and b a bit. `gb/s` could be either.
_GIGABYTES_A_SECOND = {
    **dict.fromkeys(("", "G", "g", "GB", "GB/s", "GBps"), 1.0),
    **dict.fromkeys(("MB", "MB/s", "MBps"), 1e-3),
    **dict.fromkeys(("Gbit/s", "gbit/s", "Gbit", "gbit", "Gb/s", "Gbps", "gbps"), 0.125),
}


def integer(lowest: int, highest: int = 10**9) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not re.fullmatch(r"\s*[0-9]{1,12}\s*", text) or not lowest <= int(text) <= highest:
            raise ValueError(f"{text!r} is not a whole number from {lowest} to {highest}")
        return int(text)

    return explained(read)


def names(
    known: Iterable[str], aliases: Mapping[str, str] | None = None
) -> Callable[[str], list[str]]:
    """Reads a list such as `AllReduce, all-gather` or `alltoall_perf`, or the word `all`."""
    choices = list(known)
    spellings = {name.replace("_", ""): [name] for name in choices} | {"all": choices, "none": []}
    spellings |= {alias: [name] for alias, name in (aliases or {}).items()}

    def read(text: str) -> list[str]:
        found = []
        for word in text.replace(",", " ").split() or [text]:
            spelling = re.sub(r"[-_]|perf$", "", word.lower())
            if spelling not in spellings:
                raise ValueError(f"{word!r} is not one of {', '.join(choices)} or all")
            found += spellings[spelling]
        return found

    return explained(read)


def file(text: str) -> Path:
    return Path(command_line.path(text))


@explained
def root(text: str) -> int | None:
    """None stands for every rank in turn."""
    return None if text.strip().lower() in ("all", "-1") else integer(0)(text)


@explained
def duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds > _LONGEST_DURATION:
        raise ValueError(f"{text!r} is longer than a year")
    return seconds


@explained
def bandwidth(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+(?:e[+-]?[0-9]{1,2})?)\s*(\S*)\s*", text)
    if not match or match[2] not in _GIGABYTES_A_SECOND:
        raise ValueError(f"{text!r} is not a bandwidth such as 12.5, 12.5GB/s, 800MB/s, 100Gbit/s")
    return float(match[1]) * _GIGABYTES_A_SECOND[match[2]]


@explained
def fraction(text: str) -> float:
    match = re.fullmatch(r"\s*([0-9]*\.?[0-9]+)\s*(%?)\s*", text)
    value = float(match[1]) / (100 if match[2] else 1) if match else 0.0
    if not 0 < value < 1:
        raise ValueError(f"{text!r} is not a share between 0 and 1, such as 0.25 or 25%")
    return value


def only(value: int, reason: str) -> Callable[[str], int]:
    """For a flag of nccl-tests whose other values torch gives no way to honour."""

    def read(text: str) -> int:
        if text.strip() != str(value):
            raise ValueError(f"only {value} is supported: {reason}")
        return value

    return explained(read)
