"""What a rank posts in a round, and how it is written to the store."""

import functools
import hashlib
import json
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from commcheck._base import ranks_by_value
from commcheck._protocol.codec import pack, parse, unpack

# Whose payloads a round delivers, if not one member's. csrc/bindings/host.cpp knows these too.
NOBODY = -1
EVERYBODY = -2
TOTAL = -3  # payloads whose sum, as 64-bit integers, is the sum of everybody's

ENCLOSED = b"="  # begins a payload that is a whole message, not the announcement of one

MAX_PAYLOAD = 4096
MAX_TAG = 200
_MAX_FIELD = 400


class Record(NamedTuple):
    signature: bytes  # a JSON object; ranks agree when theirs are equal
    payload: bytes
    site: bytes  # reported, never compared


DAMAGED = Record(b"", b"", b"")


def sign(**fields: object) -> bytes:
    present = {name: _shorten(value) for name, value in fields.items() if value is not None}
    return json.dumps(present, ensure_ascii=False).encode(errors="backslashreplace")


@functools.lru_cache(maxsize=1024)
def sign_call(
    call: str,
    root: int | None,
    tag: object,
    dtype: str | None,
    shape: tuple[int | str, ...] | None,
    lost_verdict: bool,
    device: str | None = None,
    op: str | None = None,
) -> bytes:
    compared = {"root": root, "tag": tag, "dtype": dtype, "shape": shape, "device": device}
    return sign(call=call, **compared, op=op, lost_verdict=lost_verdict or None)


def as_tag(tag: Any) -> str | int:
    """A plain string or integer, also for NumPy's and for members of enums."""
    if isinstance(tag, bool) or not isinstance(tag, str | numbers.Integral):
        raise TypeError(f"tag must be a string or an integer, not {type(tag).__name__}")
    plain = str.__str__(tag) if isinstance(tag, str) else int(tag)
    if len(str(plain)) > MAX_TAG:
        raise ValueError(f"tag must be at most {MAX_TAG} characters long")
    return plain


def fields_of(record: Record) -> dict[str, Any]:
    """The signature's fields; none if the record is damaged."""
    fields = parse(record.signature)
    return fields if isinstance(fields, dict) else {}


def pack_records(records: Mapping[int, Record]) -> list[Any]:
    """Equal records are written once."""
    return [[ranks, *pack(record)] for record, ranks in ranks_by_value(records).items()]


def unpack_records(packed: Any, ranks: Iterable[int]) -> dict[int, Record]:
    """A record for each of `ranks`, DAMAGED where `packed` has no valid one."""
    records = {}
    try:
        for owners, *fields in packed:
            records.update(dict.fromkeys(owners, Record(*unpack(fields))))
    except (TypeError, ValueError):
        records = {}
    return {rank: records.get(rank, DAMAGED) for rank in ranks}


def _shorten(value: object) -> object:
    """Keeps a record within its slot, and different values different."""
    text = str(value)
    if len(text) <= _MAX_FIELD:
        return value
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).hexdigest()
    return f"{text[: _MAX_FIELD // 2]}... ({digest})"
