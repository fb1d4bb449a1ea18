"""Pieces of messages that stay short however many ranks there are."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

MAX_LINES = 28
_MAX_BYTES = 10_000


def name_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """`rank 3`, or `ranks 0-2, 5`."""
    ordered = sorted(set(ranks))
    runs = [
        [rank for _, rank in run]
        for _, run in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])
    ]
    text = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:most])
    if runs[most:]:
        text += f" and {sum(map(len, runs[most:]))} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def name_some(names: Iterable[object], most: int = 3) -> str:
    distinct = list(dict.fromkeys(map(str, names)))
    rest = f" and {len(distinct) - most} more" if distinct[most:] else ""
    return ", ".join(distinct[:most]) + rest


def name_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 10 else f"{round(seconds, 1):g} s"


def name_exception(error: BaseException) -> str:
    try:
        text = " ".join(str(error).split())
    except Exception:
        text = "<unprintable>"
    return clip(f"{type(error).__name__}: {text}" if text else type(error).__name__, 400)


def clip(text: str, most: int) -> str:
    """One printable line, so that a peer's text cannot forge or garble a log."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[: most + 1])
    return text if len(text) <= most else text[: most - 3] + "..."


def ranks_by_value(facts: Mapping[int, K]) -> dict[K, list[int]]:
    """The ranks that share each fact, in the order of their lowest."""
    groups: dict[K, list[int]] = {}
    for rank in sorted(facts):
        groups.setdefault(facts[rank], []).append(rank)
    return groups


def table(rows: Sequence[tuple[Sequence[int], str]], most: int = 8) -> list[str]:
    """A line for each set of ranks, and more where its text has more."""
    labels = [name_ranks(ranks) for ranks, _ in rows[:most]]
    width = min(max(map(len, labels), default=0), 24)
    lines = []
    for label, (_, text) in zip(labels, rows, strict=False):
        first, *more = text.split("\n")
        lines.append(f"  {label:<{width}}  {first}")
        lines += [f"  {'':<{width}}    {line}" for line in more]
    if rows[most:]:
        others = name_ranks(rank for ranks, _ in rows[most:] for rank in ranks)
        lines.append(f"  {others}  not shown")
    return lines


def table_of(facts: Mapping[int, str], most: int = 8) -> list[str]:
    return table([(ranks, text) for text, ranks in ranks_by_value(facts).items()], most)


def message(headline: str, lines: Sequence[str]) -> str:
    text = "\n".join(clip(line, 700) for line in [headline, *lines][:MAX_LINES])
    return text.encode()[:_MAX_BYTES].decode(errors="ignore")
