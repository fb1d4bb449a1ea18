"""Collectives on messages whose size only the sender knows: strings and pickles.

A message is a list of byte buffers. A short one rides in the record; any other is announced there.
"""

import struct
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from commcheck._comm import ENCLOSED, EVERYBODY, Call
from commcheck._transport.plan import Pattern, Plan
from commcheck._transport.transfer import record_room, transfer

Message: TypeAlias = Sequence[Any]

_ANNOUNCED = b">"
_ANNOUNCEMENT = struct.Struct("<QQ")  # parts, bytes
_BROADCAST = Pattern.BROADCAST


def broadcast_message(call: Call, root: int, message: Message | None) -> Message:
    """`message` is None on all ranks but the root."""
    note = b"" if message is None else _note(message, record_room(call, _BROADCAST))
    (note,) = call.agree(root, None, None, note, root)
    if note[:1] == ENCLOSED:
        return (note[1:],)
    return _deliver(call, Plan(_BROADCAST, root, call.comm.size), {root: note}, message)[root]


def gather_messages(call: Call, root: int | None, message: Message) -> list[Message] | None:
    """Gives every rank's message to `root`, or with no root to all."""
    plan = Plan(Pattern.ALL_GATHER if root is None else Pattern.GATHER, root, call.comm.size)
    note = _note(message, record_room(call, plan.pattern))
    notes = call.agree(root, None, None, note, EVERYBODY)
    announced = {
        group_rank: note for group_rank, note in enumerate(notes) if note[:1] == _ANNOUNCED
    }
    moved = _deliver(call, plan, announced, message) if announced else {}
    if not plan.receives(call.comm.group_rank):
        return None
    return [
        moved[group_rank] if group_rank in announced else (note[1:],)
        for group_rank, note in enumerate(notes)
    ]


def _note(message: Message, room: int) -> bytes:
    if len(message) == 1 and len(message[0]) <= room:
        return ENCLOSED + bytes(message[0])
    return _ANNOUNCED + _ANNOUNCEMENT.pack(len(message), sum(map(len, message)))


def _deliver(
    call: Call, plan: Plan, notes: dict[int, bytes], own: Message | None
) -> dict[int, list[Any]]:
    me = call.comm.group_rank
    announced = {sender: _ANNOUNCEMENT.unpack(note[1:]) for sender, note in notes.items()}
    concerned = [sender for sender in announced if sender == me or plan.receives(me)]
    mine = [np.frombuffer(part, np.uint8) for part in own or ()]
    sizes = {sender: np.array([announced[sender][1]], "<u8") for sender in concerned}
    if any(count != 1 for count, _ in announced.values()):
        sizes = {sender: np.empty(announced[sender][0], "<u8") for sender in concerned}
        if me in sizes:
            sizes[me][:] = [len(part) for part in mine]
        transfer(call, plan, {sender: [row.view(np.uint8)] for sender, row in sizes.items()})
    payloads = {
        sender: mine if sender == me else [np.empty(size, np.uint8) for size in row]
        for sender, row in sizes.items()
    }
    call.step("allocate")  # so that a rank without the memory fails before the others send
    transfer(call, plan, payloads)
    return payloads
