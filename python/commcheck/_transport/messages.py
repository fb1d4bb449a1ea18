"""Collectives on messages whose size only the sender knows: strings and pickles.

A message is a list of byte buffers. A short one rides in the record; any other is announced there.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from commcheck._buffers import HostBuffer
from commcheck._comm import Call
from commcheck._protocol import ENCLOSED, EVERYBODY
from commcheck._transport.plan import Plan, plan_broadcast, plan_gather
from commcheck._transport.transfer import record_room, transfer

Message: TypeAlias = Sequence[Any]

_ANNOUNCED = b">"
_ANNOUNCEMENT = struct.Struct("<QQ")  # parts, bytes


def broadcast_message(call: Call, root: int, message: Message | None) -> Message:
    """`message` is None on all ranks but the root."""
    note = b"" if message is None else _note(message, record_room(call, "broadcast"))
    (note,) = call.agree(root, None, None, note, root)
    if note[:1] == ENCLOSED:
        return (note[1:],)

    def plan(sizes: dict[int, int]) -> Plan:
        return plan_broadcast(call.comm.size, root, sizes[root])

    return _deliver(call, plan, {root: note}, message or (), True)[root]


def gather_messages(call: Call, root: int | None, message: Message) -> list[Message] | None:
    """Gives every rank's message to `root`, or with no root to all."""
    me = call.comm.group_rank
    notes = call.agree(root, None, None, _note(message, record_room(call, "gather")), EVERYBODY)
    receiving, moved = root is None or root == me, {}
    if announced := {rank: note for rank, note in enumerate(notes) if note[:1] == _ANNOUNCED}:

        def plan(sizes: dict[int, int]) -> Plan:
            return plan_gather(me, root, tuple(sizes.get(rank, 0) for rank in range(len(notes))))

        moved = _deliver(call, plan, announced, message, receiving)
    if not receiving:
        return None
    return [moved[rank] if rank in moved else (note[1:],) for rank, note in enumerate(notes)]


def _note(message: Message, room: int) -> bytes:
    if len(message) == 1 and len(message[0]) <= room:
        return ENCLOSED + bytes(message[0])
    return _ANNOUNCED + _ANNOUNCEMENT.pack(len(message), sum(map(len, message)))


def _deliver(
    call: Call,
    plan: Callable[[dict[int, int]], Plan],
    notes: dict[int, bytes],
    own: Message,
    receiving: bool,
) -> dict[int, Message]:
    """Moves the announced messages. `plan` takes the bytes of each sender."""
    me, meet = call.comm.group_rank, partial(call.step, "allocate")
    announced = {sender: _ANNOUNCEMENT.unpack(note[1:]) for sender, note in notes.items()}
    others = [sender for sender in announced if sender != me and receiving]

    def move(
        sizes: dict[int, int], source: Message, lengths: dict[int, Sequence[int]]
    ) -> dict[int, HostBuffer]:
        mine = HostBuffer(*(np.frombuffer(part, np.uint8) for part in source))
        theirs = {s: HostBuffer(*(np.empty(n, np.uint8) for n in lengths[s])) for s in others}
        transfer(call, plan(sizes), lambda: (mine, theirs), meet)
        return theirs | {me: mine} if me in announced else theirs

    lengths: dict[int, Any] = {sender: [size] for sender, (_, size) in announced.items()}
    if any(count != 1 for count, _ in announced.values()):
        sizes = {sender: 8 * count for sender, (count, _) in announced.items()}
        table = np.array([len(part) for part in own], "<u8").data
        tables = move(sizes, [table], {sender: [size] for sender, size in sizes.items()})
        lengths = {sender: table.parts[0].view("<u8") for sender, table in tables.items()}
    moved = move({sender: size for sender, (_, size) in announced.items()}, own, lengths)
    return {sender: buffer.parts for sender, buffer in moved.items()}
