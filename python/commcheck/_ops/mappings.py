"""The all-reduce of a number, or of a mapping of numbers and arrays, by key."""

from __future__ import annotations

import functools
import hashlib
import json
import marshal
import math
import numbers
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from commcheck._base import MismatchError, name_some, ranks_by_value, table
from commcheck._buffers import Array, Buffer, array_of
from commcheck._comm import Call
from commcheck._native import reduce
from commcheck._ops.folding import Reduction, require_reducible
from commcheck._ops.steps import cut, in_host_memory, require_one_device
from commcheck._protocol import EVERYBODY, disagree_on, odd_ones_out, write_mismatch
from commcheck._transport import gather_messages, record_room, run_locally

_DIGEST = 16
_BATCH_BYTES = 1 << 20  # small arrays of one dtype share a reduction, up to this size

_COMBINE: dict[str, Callable[[Any, Any], Any]] = {
    "sum": operator.add,
    "avg": operator.add,
    "prod": operator.mul,
    "min": lambda a, b: b if b < a or b != b else a,
    "max": lambda a, b: b if b > a or b != b else a,
}


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Complex | np.bool_) and not isinstance(value, np.timedelta64)


def all_reduce_values(call: Call, op: str, value: Any) -> Callable[[], Any]:
    """Returns what builds the new value, once the call is over."""
    plain: dict[str, Any] = {}
    arrays: dict[str, Array] = {}
    layout: dict[str, str] = {}
    for name, leaf in sorted(_leaves(value, ""), key=operator.itemgetter(0)):
        if name in layout:
            raise ValueError(f"two keys are both written as {name}")
        try:
            layout[name] = _add_leaf(name, leaf, op, plain, arrays)
        except TypeError as error:
            raise TypeError(f"{name}: {error}" if name else str(error)) from None
    require_one_device([array for array in arrays.values() if array.gpu], "arrays on GPUs")

    # What fits rides with the numbers, so that a few metrics take one round.
    room, enclosed = record_room(call, "all_gather") // 2, {}
    for name, array in arrays.items():
        if array.gpu is None and array.nbytes <= room:
            room -= array.nbytes
            enclosed[name] = array.empty(array.shape)
    data = [in_host_memory(arrays[name].read()).tobytes() for name in enclosed]
    own = marshal.dumps([*plain.values(), *data], 2)
    kind = "number" if is_number(value) else "mapping"
    columns = zip(*map(marshal.loads, _gather(call, op, kind, layout, own)), strict=True)
    gathered = dict(zip([*plain, *enclosed], columns, strict=True))

    results: dict[str, Any] = {}
    for batch in _batches({name: array for name, array in arrays.items() if name not in enclosed}):
        results |= zip(batch, _reduce_batch(call, op, list(batch.values())), strict=True)

    def build() -> Any:
        for name in plain:
            results[name] = _reduce_numbers(op, gathered[name])
        for name, (results[name], out) in enclosed.items():
            reduce.fold(arrays[name].dtype, op, in_host_memory(out).parts[0].data, gathered[name])
        return _rebuild(value, "", results)

    return build


def _leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping):
        yield name, value
        return
    for key, item in value.items():
        yield from _leaves(item, _child(name, key))


def _rebuild(value: Any, name: str, results: Mapping[str, Any]) -> Any:
    if not isinstance(value, Mapping):
        return results[name]
    return {key: _rebuild(item, _child(name, key), results) for key, item in value.items()}


def _child(name: str, key: object) -> str:
    return f"{name}[{_plain_key(key)!r}]" if name else repr(_plain_key(key))


def _plain_key(key: object) -> object:
    """Keys that are equal get one name, also if they are NumPy's or members of enums."""
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, numbers.Integral):
        return int(key)
    return float(key) if isinstance(key, float | np.floating) else key


def _add_leaf(
    name: str, leaf: Any, op: str, plain: dict[str, Any], arrays: dict[str, Array]
) -> str:
    """Returns what ranks must agree on. One may have the integer 0 where others have floats."""
    if not is_number(leaf):
        array = arrays[name] = array_of(leaf)
        require_reducible(array, op)
        return f"{array.dtype} of shape {array.shape}" + " on a GPU" * bool(array.gpu)
    if isinstance(leaf, bool | np.bool_):
        plain[name] = bool(leaf) if op in ("min", "max") else int(leaf)
    elif isinstance(leaf, numbers.Integral):
        plain[name] = int(leaf)
    elif isinstance(leaf, numbers.Real):
        plain[name] = float(leaf)
    elif op in ("min", "max"):
        raise TypeError(f'op "{op}" makes no sense for complex numbers: they have no order')
    else:
        plain[name] = complex(leaf)
    return "a number"


def _reduce_numbers(op: str, values: Sequence[Any]) -> Any:
    result = functools.reduce(_COMBINE[op], values)
    if op == "avg":
        result /= len(values)
    # Which NaN comes out depends on the processor.
    return math.nan if type(result) is float and math.isnan(result) else result


def _gather(call: Call, op: str, kind: str, layout: dict[str, str], own: bytes) -> list[Any]:
    """Every rank's bytes, if all have the same layout."""
    described = json.dumps(layout).encode()
    digest = hashlib.blake2b(described, digest_size=_DIGEST).digest()
    fits = _DIGEST + len(own) <= record_room(call, "all_gather")
    notes = call.agree(None, kind, None, digest + own * fits, EVERYBODY, None, op)
    digests = [note[:_DIGEST] for note in notes]
    if len(set(digests)) > 1:
        _fail(call, digests, described)
    if all(len(note) > _DIGEST for note in notes):
        return [note[_DIGEST:] for note in notes]
    return [part for (part,) in gather_messages(call, None, [own]) or ()]


def _fail(call: Call, digests: list[bytes], described: bytes) -> NoReturn:
    """One rank for each layout describes it."""
    speaks = digests.index(digests[call.comm.group_rank]) == call.comm.group_rank
    messages = gather_messages(call, None, [described * speaks]) or ()
    layouts = {
        digest: json.loads(bytes(text))
        for digest, (text,) in zip(digests, messages, strict=True)
        if len(text)
    }
    facts = dict(zip(call.comm.ranks, digests, strict=True))
    names = sorted({name for layout in layouts.values() for name in layout})
    differing = [name for name in names if len({each.get(name) for each in layouts.values()}) > 1]
    common = {name for name in differing if all(name in each for each in layouts.values())}

    def describe(layout: dict[str, str]) -> str:
        has = [f"{n} ({layout[n]})" if n in common else n for n in differing if n in layout]
        lacks = [name for name in differing if name not in layout]
        sides = ("has", has), ("lacks", lacks)
        return "; ".join(f"{verb} {name_some(each, 8)}" for verb, each in sides if each)

    odd = odd_ones_out(facts)
    subject = "values of " if len(common) == len(differing) else ""
    keys = f"{subject}{'key' if len(differing) == 1 else 'keys'} {name_some(differing, 8)}"
    lines = table([(ranks, describe(layouts[d])) for d, ranks in ranks_by_value(facts).items()])
    call.fail(
        MismatchError(write_mismatch(call.title, disagree_on(odd, [keys]), lines, facts), odd)
    )


def _batches(arrays: dict[str, Array]) -> list[dict[str, Array]]:
    batches: list[dict[str, Array]] = []
    latest: dict[object, tuple[dict[str, Array], int]] = {}  # and its bytes, by kind of array
    for name, array in arrays.items():
        kind = array.dtype, array.device_type
        batch, size = latest.get(kind, ({}, 0))
        if not batch or size + array.nbytes > _BATCH_BYTES:
            batch, size = {}, 0
            batches.append(batch)
        batch[name] = array
        latest[kind] = batch, size + array.nbytes
    return batches


def _reduce_batch(call: Call, op: str, arrays: list[Array]) -> list[Any]:
    first, sizes = arrays[0], [array.nbytes for array in arrays]

    def allocate() -> tuple[list[tuple[Any, Buffer]], Array, Buffer]:
        results = [array.empty(array.shape) for array in arrays]
        if len(arrays) == 1:
            return results, first, results[0][1]
        flat, packed = first.empty((sum(sizes) // first.itemsize,))
        for array, part in zip(arrays, cut(packed, sizes), strict=True):
            part.copy_from(array.read())
        return results, array_of(flat), packed

    def unpack() -> None:
        for (_, out), part in zip(results, cut(reduced, sizes), strict=True):
            out.copy_from(part)

    results, source, reduced = run_locally(call, first.gpu, allocate)
    Reduction(call, op).all_reduce_into(source, reduced)
    if len(arrays) > 1:
        run_locally(call, first.gpu, unpack)
    return [result for result, _ in results]
