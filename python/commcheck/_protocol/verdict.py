"""From records to a verdict. Pure: equal records give an equal verdict on every rank."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from commcheck._base import errors, message, name_ranks, name_some, ranks_by_value, table
from commcheck._protocol.codec import pack, unpack
from commcheck._protocol.mismatch import differing_fields, disagree_on, write_mismatch
from commcheck._protocol.record import EVERYBODY, NOBODY, TOTAL, Record, fields_of

GO = "go"
CLOSED = "closed"  # somebody gave up on the round; `ranks` are known to be gone
STALE = "stale"  # the round belongs to an earlier run of the job
MISMATCH = "mismatch"
FAILURE = "failure"
DAMAGE = "damage"
OUT_OF_STEP = "out of step"
MISSING = "missing"
INCOMPATIBLE = "incompatible"

_ERRORS = {
    MISMATCH: errors.MismatchError,
    INCOMPATIBLE: errors.MismatchError,
    FAILURE: errors.RankError,
    DAMAGE: errors.CorruptionError,
    OUT_OF_STEP: errors.CorruptionError,
    MISSING: errors.MissingRankError,
}


class Verdict(NamedTuple):
    kind: str
    payloads: Sequence[bytes] = ()
    ranks: Sequence[int] = ()
    message: str = ""

    def error(self) -> errors.CommCheckError:
        usable = self.kind not in (MISSING, OUT_OF_STEP, INCOMPATIBLE)
        return _ERRORS[self.kind](self.message, self.ranks, usable)

    def pack(self) -> list[Any]:
        return [self.kind, pack(self.payloads), list(self.ranks), self.message]


def unpack_verdict(packed: Any) -> Verdict | None:
    try:
        kind, payloads, ranks, text = packed
        if kind in (GO, CLOSED, STALE, *_ERRORS) and all(type(rank) is int for rank in ranks):
            return Verdict(kind, unpack(payloads), list(ranks), str(text))
    except (TypeError, ValueError):
        pass
    return None


def judge(records: Mapping[int, Record], number: int, source: int = NOBODY) -> Verdict:
    """Decides call `number` from the record of each global rank, given in the group's order.

    `source` is the group rank whose payload is delivered, or one of record.py's constants.
    """
    signatures = ranks_by_value({rank: record.signature for rank, record in records.items()})
    sides = [_Side(ranks, fields_of(records[ranks[0]])) for ranks in signatures.values()]
    if len(sides) == 1 and sides[0].fields and "failed" not in sides[0].fields:
        return Verdict(GO, _deliver([record.payload for record in records.values()], source))

    sound = [side for side in sides if side.fields and "failed" not in side.fields]
    usual = _reference(sound or sides)
    title = name_call(usual.fields.get("call", "a checked call"), number, usual.fields.get("tag"))
    if failed := [side for side in sides if "failed" in side.fields]:
        return _failure(title, failed, records)
    if damaged := _ranks_of(side for side in sides if not side.fields):
        text = f"{title}: the record of {name_ranks(damaged)} changed on its way to the other ranks"
        return Verdict(DAMAGE, (), damaged, message(text, []))
    behind = _ranks_of(side for side in sides if side.fields.get("lost_verdict"))
    if 0 < len(behind) < len(records):
        text = f"{title}: {name_ranks(behind)} could not read the last verdict and fell out of step"
        return Verdict(OUT_OF_STEP, (), behind, message(text, []))
    return _mismatch(title, usual, sides, records)


def name_call(call: object, number: int, tag: object) -> str:
    label = "" if tag is None else f", tag {json.dumps(tag, ensure_ascii=False)}"
    return f"{call} (call {number}{label})"


class _Side(NamedTuple):
    """Ranks with equal signatures."""

    ranks: list[int]
    fields: dict[str, Any]


def _ranks_of(sides: Iterable[_Side]) -> list[int]:
    return sorted(rank for side in sides for rank in side.ranks)


def _reference(sides: Sequence[_Side]) -> _Side:
    """The largest side; on a tie, one that holds its own root, else that of the lowest rank."""
    return max(sides, key=lambda c: (len(c.ranks), c.fields.get("root") in c.ranks, -c.ranks[0]))


def _deliver(payloads: list[bytes], source: int) -> list[bytes]:
    if source == TOTAL:
        return [total(payloads).to_bytes(8, "little")]
    if source == NOBODY:
        return []
    return payloads if source == EVERYBODY else [payloads[source]]


def total(payloads: Iterable[bytes]) -> int:
    return sum(int.from_bytes(payload, "little") for payload in payloads) % 2**64


def _sites(ranks: Iterable[int], records: Mapping[int, Record]) -> str:
    return name_some(records[rank].site.decode(errors="replace") for rank in ranks)


def _failure(title: str, failed: Sequence[_Side], records: Mapping[int, Record]) -> Verdict:
    ranks = _ranks_of(failed)
    lines = table(
        [(c.ranks, f"{c.fields['failed']}\nat {_sites(c.ranks, records)}") for c in failed], 4
    )
    if traceback := records[ranks[0]].payload.decode(errors="replace").splitlines():
        lines += [f"  Traceback of rank {ranks[0]} (most recent call last):"]
        lines += [f"  {line}" for line in traceback[-16:]]
    return Verdict(FAILURE, (), ranks, message(f"{title} failed on {name_ranks(ranks)}", lines))


def _mismatch(
    title: str, usual: _Side, sides: Sequence[_Side], records: Mapping[int, Record]
) -> Verdict:
    odd = [side for side in sides if side is not usual]
    differing = differing_fields(usual.fields, [side.fields for side in odd])
    if "call" in differing:
        differing = ["call"]

    def describe(side: _Side) -> str:
        details = ", ".join(
            f"{name}={_show(name, value)}" for name, value in side.fields.items() if name != "call"
        )
        return f"{side.fields.get('call')}({details}) at {_sites(side.ranks, records)}"

    ranks = _ranks_of(odd)
    lines = table([(side.ranks, describe(side)) for side in [usual, *odd]])
    facts = {rank: record.signature for rank, record in records.items()}
    text = write_mismatch(title, disagree_on(ranks, differing or ["call"]), lines, facts)
    return Verdict(MISMATCH, (), ranks, text)


def _show(name: str, value: object) -> str:
    if name == "tag":
        return json.dumps(value, ensure_ascii=False)
    return str(tuple(value)).replace("'", "") if isinstance(value, list) else str(value)
