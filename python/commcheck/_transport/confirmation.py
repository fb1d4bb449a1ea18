"""The round after a transfer: did every receiver see the digests that its sender saw?

A sender posts a fingerprint of its digests once for each receiver, and each receiver posts its
negative, so a healthy transfer adds up to zero. That keeps the round at eight bytes a rank. Only a
fault costs the further rounds that find the link and the bytes.
"""

import json
import struct
from collections.abc import Sequence

from commcheck._base import CorruptionError, message, name_ranks, table_of
from commcheck._comm import Call
from commcheck._native import host
from commcheck._protocol import EVERYBODY, TOTAL, total
from commcheck._transport.interface import Digests
from commcheck._transport.plan import Move, Plan

_MOST_FINDINGS = 4


def confirm(call: Call, plan: Plan, digests: Digests, hint: str) -> None:
    if _all_match(call, digests):
        return
    if plan.sliced:
        digests = _of_one_bad_move(call, digests)
    me = call.comm.group_rank
    own = next((row for move, row in digests.items() if move.sender == me), [])
    sent = call.step("digests", _pack(own), EVERYBODY)
    findings = []
    for move, row in digests.items():
        expected = struct.unpack(f"<{len(sent[move.sender]) // 4}I", sent[move.sender])
        if wrong := [i for i, (a, b) in enumerate(zip(row, expected, strict=True)) if a != b]:
            chunk = plan.chunk_size(move)
            last = min(move.size, (wrong[-1] + 1) * chunk) - 1
            findings.append([move.sender, wrong[0] * chunk, last, move.size])
    report = json.dumps(findings[:_MOST_FINDINGS]).encode() if findings else b""
    call.fail(_error(call, call.step("findings", report, EVERYBODY), hint))


def weight_of(move: Move, me: int) -> int:
    """How often this rank adds the move's fingerprint."""
    return len(move.receivers) - (me in move.receivers) if move.sender == me else -1


def _all_match(call: Call, digests: Digests) -> bool:
    me, balance = call.comm.group_rank, 0
    for move, row in digests.items():
        balance += host.fingerprint(move.sender, move.receivers.start, row) * weight_of(move, me)
    return not total(call.step("confirm", (balance % 2**64).to_bytes(8, "little"), TOTAL))


def _of_one_bad_move(call: Call, digests: Digests) -> Digests:
    """Bisects the pairs of ranks, since the digests of all would not fit a round."""
    size = call.comm.size

    def among(pairs: range) -> Digests:
        return {m: row for m, row in digests.items() if m.sender * size + m.receivers[0] in pairs}

    pairs = range(size * size)
    while half := len(pairs) // 2:
        pairs = pairs[half:] if _all_match(call, among(pairs[:half])) else pairs[:half]
    return among(pairs)


def _error(call: Call, reports: Sequence[bytes], hint: str) -> CorruptionError:
    ranks = call.comm.ranks
    found = {
        ranks[group_rank]: json.loads(report) for group_rank, report in enumerate(reports) if report
    }
    senders = {ranks[sender] for findings in found.values() for sender, *_ in findings}
    lines = table_of(
        {
            receiver: "; ".join(
                f"wrong data from rank {ranks[sender]} within bytes {first}-{last} of {size}"
                for sender, first, last, size in findings
            )
            for receiver, findings in found.items()
        }
    )
    lines += [f"  {hint}"] if hint else []
    link = f"bytes from {name_ranks(senders)} changed on their way to {name_ranks(found)}"
    headline = f"{call.title}: {link}"
    return CorruptionError(message(headline, lines), [*senders, *found])


def _pack(row: list[int]) -> bytes:
    return struct.pack(f"<{len(row)}I", *row)
