"""Which ranks are at fault when ranks differ, and the words for it."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from commcheck._base import message, name_ranks, ranks_by_value

TIE = "  It is a tie, so either side may be the one at fault."


def odd_ones_out(facts: Mapping[int, Hashable], root: int | None = None) -> list[int]:
    """All but the largest side; on a tie, but the root's side, or else the lowest rank's."""
    usual = max(ranks_by_value(facts).values(), key=lambda ranks: (len(ranks), root in ranks))
    return sorted(facts.keys() - usual)


def differing_fields(usual: Mapping[str, Any], others: Collection[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for fields in [usual, *others] for name in fields)
    return [name for name in names if any(each.get(name) != usual.get(name) for each in others)]


def disagree_on(odd: Collection[int], subjects: Iterable[str]) -> str:
    verb = "disagrees" if len(odd) == 1 else "disagree"
    return f"{name_ranks(odd)} {verb} on the {' and '.join(subjects)}"


def differs_on(odd: Collection[int], subject: str) -> str:
    return f"the {subject} differs on {name_ranks(odd)}"


def write_mismatch(
    title: str,
    cause: str,
    sides: Sequence[str],
    facts: Mapping[int, Hashable],
    advice: Sequence[str] = (),
) -> str:
    """`sides` are the lines that show what each rank has, and `facts` what the ranks differ in."""
    return message(f"{title}: {cause}", [*sides, *note_tie(facts), *advice])


def note_tie(facts: Mapping[int, Hashable]) -> list[str]:
    """A line for a message, if no fact is that of more ranks than every other."""
    sizes = sorted(map(len, ranks_by_value(facts).values()), reverse=True)
    tied = len(sizes) > 1 and sizes[0] == sizes[1]
    return [TIE] * tied
