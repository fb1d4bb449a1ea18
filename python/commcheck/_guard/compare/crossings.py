"""Equal calls that may carry different things. A correct program could make them. Pure."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from commcheck._base import name_ranks, table_of
from commcheck._guard.compare.mismatches import Records, first_names_apart, title_of
from commcheck._guard.model.journal import label_key
from commcheck._guard.model.label import BINDING, METRIC, OBJECT, PARAMETERS, PLACE
from commcheck._native import guard as native
from commcheck._protocol import odd_ones_out, write_mismatch


class Crossing(NamedTuple):
    text: str
    ranks: list[int]
    topic: str  # equal for all calls from these places


def find_crossing(
    where: str, before: Records, after: Records, used: Mapping[int, Collection[int]]
) -> Crossing | None:
    """`used` has the labels that each rank's calls have had in this sequence."""
    return _of_labels(where, after, used) or _of_lines(where, before, after)


def _of_labels(
    where: str, records: Records, used: Mapping[int, Collection[int]]
) -> Crossing | None:
    labels = {rank: each["label"] for rank, each in records.items() if each["label"]}
    examples = {label["hash"]: rank for rank, label in labels.items()}.values()

    def has_used(rank: int, other: int) -> bool:
        return label_key(records[other]["hashes"][1], labels[other]["hash"]) in used.get(rank, ())

    hashes = {
        labels[one]["hash"]
        for one in examples
        for other in examples
        if one != other
        and ((has_used(one, other) and has_used(other, one)) or _clash(labels[one], labels[other]))
    }
    facts = {rank: label["hash"] for rank, label in labels.items() if label["hash"] in hashes}
    if not facts:
        return None
    odd = odd_ones_out(facts)
    usual = min(facts.keys() - odd)
    lines = table_of({rank: f"at {records[rank]['site']}" for rank in facts}, 4)
    kinds = {labels[rank]["kind"] for rank in (usual, odd[0])}
    if PLACE in kinds:
        cause = f"{name_ranks(odd)} may have swapped it with the creation of another group"
    elif kinds == {PARAMETERS}:
        cause = f"it holds other parameters or buffers on {name_ranks(odd)}"
        lines = first_names_apart({rank: labels[rank] for rank in facts}) + lines
    else:
        ours, theirs = (_name(labels[rank]) for rank in (usual, odd[0]))
        cause = f"{ours} on rank {usual} met {theirs} on rank {odd[0]}"
    text = write_mismatch(title_of(records[usual], where), cause, lines, facts)
    return Crossing(text, odd, _topic(records, facts))


def _clash(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether different labels are suspect even if they never cross. Most only show roles."""
    if one["kind"] != other["kind"]:
        return any(each["kind"] == OBJECT and each["text"] for each in (one, other))
    if one["kind"] == PARAMETERS:
        # Where no name is shared, a rank may have its own names for the same model.
        shared = not set(one["names"]).isdisjoint(other["names"])
        return shared or bool(one["whole"] and one["whole"] == other["whole"])
    if one["kind"] == METRIC:  # A name may hold the rank.
        return len({re.sub(r"\d+", "", each["text"]) for each in (one, other)}) > 1
    return bool(one["kind"] == OBJECT)


def _name(label: dict[str, Any]) -> str:
    if label["kind"] == OBJECT:
        return f"a part of {label['text']}" if label["text"] else "a plain tensor"
    return repr(label["text"])


def _of_lines(where: str, before: Records, after: Records) -> Crossing | None:
    """Some ranks may have made two like calls in the opposite order."""
    ranks = sorted(before.keys() & after.keys())
    marks = {rank: tuple(after[rank]["hashes"][4:]) for rank in ranks}
    kinds = set(marks.values())
    crossed = {one for one in kinds for other in kinds if _are_swapped(one, other)}
    involved = {rank: mark for rank, mark in marks.items() if mark in crossed}
    if not involved:
        return None
    odd = odd_ones_out(involved)
    cause = (
        f"{name_ranks(odd)} may have swapped it with the call before: "
        "the same two lines ran in crossed order"
    )
    sides = table_of({r: f"{before[r]['site']}, then {after[r]['site']}" for r in involved})
    text = write_mismatch(title_of(after[ranks[0]], where), cause, sides, involved)
    return Crossing(text, odd, _topic(after, involved))


def _are_swapped(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Each is a call's label and that of the call before. The native code knows their format."""
    unnamed = [(0, 1, 0, 0, *(word % BINDING for word in each)) for each in (one, other)]
    return bool(native.merge(*unnamed)[0] & native.CROSSED)


def _topic(records: Records, ranks: Collection[int]) -> str:
    return " ".join(sorted({records[rank]["place"] for rank in ranks}))
