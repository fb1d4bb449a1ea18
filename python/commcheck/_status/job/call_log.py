"""Reads the slots of csrc/host/call_log.h."""

import struct

from commcheck._base import clip
from commcheck._status.job.model import RecordedCall

_SLOT = struct.Struct("=QQd352sQ")


def read_calls(log: bytes) -> list[RecordedCall]:
    """The oldest comes first. A slot that was being written is left out."""
    whole = log[: len(log) - len(log) % _SLOT.size]
    calls: list[RecordedCall] = []
    for head, number, time, text, tail in sorted(_SLOT.iter_unpack(whole)):
        if head and head == tail:
            parts = [clip(part.decode(errors="replace"), 300) for part in text.split(b"\0")[:4]]
            sequence, name, where, site = [*parts, "", "", ""][:4]
            call = RecordedCall(sequence, number, name, where, site, time)
            if not (calls and _is_same(calls[-1], call)):
                calls.append(call)
    return calls


def _is_same(first: RecordedCall, second: RecordedCall) -> bool:
    """The guard logs a checked call too, and a fast path may hand its call on."""
    is_checked = "/" not in second.sequence and first.sequence.startswith(f"{second.sequence}/")
    return first[:3] == second[:3] or (is_checked and first.name == second.name)
