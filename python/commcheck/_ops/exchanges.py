"""Checked scatter and all-to-all. Receivers learn from the senders what they will get."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from commcheck._base import Timeout
from commcheck._buffers import (
    Array,
    Block,
    Buffer,
    HostBuffer,
    array_of,
    blocks_of,
    example_of,
    kind_of,
)
from commcheck._comm import Call
from commcheck._ops.steps import Slices, cut, in_host_memory, require_one_device, step_bytes
from commcheck._protocol import EVERYBODY
from commcheck._transport import (
    Buffers,
    Plan,
    broadcast_message,
    plan_all_to_all,
    plan_scatter,
    record_room,
    run_locally,
    transfer,
)

ArrayT = TypeVar("ArrayT")

_NOTHING = Block((), 0, 0)


def safe_scatter(
    parts: Sequence[ArrayT] | None,
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> ArrayT:
    """Returns a new copy of this rank's entry in the `parts` of global rank `src`.

    Only `src` needs the list, which follows the group's order. Parts may differ in shape and dtype.
    """
    with Call("safe_scatter", group, timeout, tag) as call:
        root, me = call.group_rank_of(src, "src"), call.comm.group_rank
        arrays = _arrays(call, parts) if me == root else []
        (note,) = broadcast_message(call, root, [_announce(call, arrays)] if arrays else None)
        text, enclosed, data = bytes(note).partition(b"\0")
        kinds, entries = json.loads(text)
        described = [(kinds[kind], tuple(shape)) for kind, *shape in entries]
        if not enclosed:
            result: ArrayT = _scatter(call, root, arrays, described)
            return result
    kind, shape = described[me]
    result, out = example_of(kind, partial(_own_gpu, call)).empty(shape)
    start = sum(math.prod(shape) * kind[2] for kind, shape in described[:me])
    in_host_memory(out).fill(data[start : start + out.size])
    return result


def safe_all_to_all(
    parts: Sequence[ArrayT],
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> list[ArrayT]:
    """Sends each rank its entry in `parts`, and returns new arrays with what each sent this one.

    Both lists follow the group's order. First dimensions may differ, and receivers need not know
    them. Dtype, kind of device and the other dimensions must agree.
    """
    with Call("safe_all_to_all", group, timeout, tag) as call:
        return _all_to_all(call, _arrays(call, parts))


def _arrays(call: Call, parts: Any) -> list[Array]:
    if not isinstance(parts, Sequence) or isinstance(parts, str | bytes):
        raise TypeError(f"parts must be a list of tensors or arrays, not {type(parts).__name__}")
    if len(parts) != call.comm.size:
        raise ValueError(f"parts needs {call.comm.size} entries, one a rank, not {len(parts)}")
    arrays = [array_of(part) for part in parts]
    require_one_device(arrays, "the parts")
    return arrays


def _values(arrays: Sequence[Array], room: int) -> bytes | None:
    """Their bytes, if those can ride in a record that has this much room."""
    if arrays[0].gpu is not None or sum(array.nbytes for array in arrays) > room:
        return None
    return b"".join(in_host_memory(array.read()).tobytes() for array in arrays)


def _announce(call: Call, arrays: Sequence[Array]) -> bytes:
    kinds: dict[object, int] = {}
    entries = [[kinds.setdefault(kind_of(array), len(kinds)), *array.shape] for array in arrays]
    text = json.dumps([list(kinds), entries], separators=(",", ":")).encode()
    values = _values(arrays, record_room(call, "broadcast") - len(text) - 1)
    return text if values is None else text + b"\0" + values


def _scatter(
    call: Call, root: int, arrays: Sequence[Array], described: Sequence[tuple[Any, tuple[int, ...]]]
) -> Any:
    me = call.comm.group_rank
    kind, shape = described[me]
    like = arrays[me] if arrays else example_of(kind, partial(_own_gpu, call))
    result, out = run_locally(call, like.gpu, lambda: like.empty(shape))
    limit = _limit(call, like)
    blocks = [list(blocks_of(shape, kind[2], limit)) for kind, shape in described]
    for step in range(max(map(len, blocks))):
        now = [_nth(each, step) for each in blocks]
        plan = plan_scatter(me, root, [block.size for block in now])
        _step(
            call, like.gpu, plan, arrays, now, {root: out.part(now[me].start, now[me].stop)}, step
        )
    return result


def _own_gpu(call: Call) -> int:
    from commcheck._transport.gpu import own_gpu

    return own_gpu(call.comm.live_group())


def _all_to_all(call: Call, arrays: list[Array]) -> list[Any]:
    me, like = call.comm.group_rank, arrays[0]
    rest = like.shape[1:]
    for array in arrays:
        if (array.dtype, array.shape[1:], bool(array.shape)) != (
            like.dtype,
            rest,
            bool(like.shape),
        ):
            found = f"{like.dtype} {like.shape} and {array.dtype} {array.shape}"
            raise ValueError(f"parts may differ only in their first dimension, unlike {found}")

    def shape_of(rows: int) -> tuple[int, ...]:
        return (rows, *rest) if like.shape else ()

    rows, most, enclosed = _exchange_rows(call, arrays)
    made = run_locally(call, like.gpu, lambda: [like.empty(shape_of(n)) for n in rows])
    if enclosed is not None:
        for (_, out), data in zip(made, enclosed, strict=True):
            in_host_memory(out).fill(data)
        return [result for result, _ in made]

    blocks: Callable[..., Any] = partial(
        blocks_of, itemsize=like.itemsize, limit=_limit(call, like)
    )
    outgoing = [list(blocks(array.shape)) for array in arrays]
    incoming = [list(blocks(shape_of(n))) for n in rows]
    for step, longest in enumerate(blocks(shape_of(most))):
        sent, got = ([_nth(each, step) for each in side] for side in (outgoing, incoming))
        plan = plan_all_to_all(me, [b.size for b in sent], [b.size for b in got], longest.size)
        into = {s: out.part(got[s].start, got[s].stop) for s, (_, out) in enumerate(made)}
        _step(call, like.gpu, plan, arrays, sent, into, step)
    return [result for result, _ in made]


def _exchange_rows(call: Call, arrays: list[Array]) -> tuple[list[int], int, list[bytes] | None]:
    """The rows that each rank sends this one, the most between any two, and the bytes if all rode.

    A record has a rank's largest count, and then as far as they fit, all its counts and its values.
    """
    me, ranks, like = call.comm.group_rank, call.comm.size, arrays[0]
    counts = [array.shape[0] if array.shape else 1 for array in arrays]
    header = struct.Struct(f"<{1 + ranks}Q")
    note, room = header.pack(max(counts), *counts), record_room(call, "all_gather") - header.size
    values = _values(arrays, room - 1)
    note = note[:8] if room < 0 else note if values is None else note + b"=" + values
    shape: Any = ("*", *like.shape[1:]) if like.shape else ()
    notes = call.agree(None, like.dtype, shape, note, EVERYBODY, like.device_type)
    most = max(int.from_bytes(note[:8], "little") for note in notes)
    if room < 0:
        sent, got = np.array(counts, "<u8"), np.full(ranks, counts[me], "<u8")
        slots = dict(enumerate(cut(HostBuffer(got.view(np.uint8)), [8] * ranks)))
        plan = plan_all_to_all(me, [8] * ranks, [8] * ranks, 8)
        buffers, meet = (HostBuffer(sent.view(np.uint8)), slots), partial(call.step, "rows")
        transfer(call, plan, lambda: buffers, meet, None, "These bytes say how long a part is.")
        return got.tolist(), most, None
    tables = [header.unpack_from(note)[1:] for note in notes]
    rows = [table[me] for table in tables]
    if any(len(note) == header.size for note in notes):
        return rows, most, None
    row = math.prod(like.shape[1:]) * like.itemsize
    starts = [header.size + 1 + row * sum(table[:me]) for table in tables]
    return rows, most, [n[at:][: row * k] for n, at, k in zip(notes, starts, rows, strict=True)]


def _limit(call: Call, like: Array) -> int:
    return step_bytes(call, like.gpu) // call.comm.size


def _nth(blocks: list[Block], step: int) -> Block:
    return blocks[step] if step < len(blocks) else _NOTHING


def _step(
    call: Call,
    gpu: Any,
    plan: Plan,
    arrays: Sequence[Array],
    blocks: Sequence[Block],
    into: Mapping[int, Buffer],
    number: int,
) -> None:
    """Sends a block of each array, if this rank has any, and receives `into` buffers by sender."""
    me = call.comm.group_rank

    def allocate() -> Buffers:
        sources = [
            array.block(block.slices).read() if block.size else HostBuffer()
            for array, block in zip(arrays, blocks, strict=False)
        ]
        if sources and sources[me].size:
            into[me].copy_from(sources[me])
        return Slices(sources), into

    hint = f"These bytes are those of step {number + 1} of the transfer." if number else ""
    transfer(call, plan, allocate, partial(call.step, "allocate"), gpu, hint)
