"""The round after a transfer: did every receiver see the digests that its sender saw?

A sender posts a fingerprint of its digests once for each reader, and each reader posts its
negative, so a healthy transfer adds up to zero. That keeps the round at eight bytes a rank. Only a
fault costs the two further rounds that find the link and the bytes.
"""

import hashlib
import json
import struct
from collections.abc import Sequence

from commcheck._base.errors import CorruptionError
from commcheck._base.text import message, name_ranks, table_of
from commcheck._comm import EVERYBODY, TOTAL, Call, total
from commcheck._transport.plan import Digests, Payloads, Plan, size_of

_MOST_FINDINGS = 4


def confirm(call: Call, plan: Plan, payloads: Payloads, digests: Digests, hint: str = "") -> None:
    me = call.comm.group_rank
    balance = sum(
        _fingerprint(sender, row) * (plan.readers(me) if sender == me else -1)
        for sender, row in digests.items()
    )
    if total(call.step("confirm", (balance % 2**64).to_bytes(8, "little"), TOTAL)) == 0:
        return

    sent = call.step("digests", _pack(digests.get(me, [])), EVERYBODY)
    findings = []
    for sender, row in digests.items():
        expected = struct.unpack(f"<{len(sent[sender]) // 4}I", sent[sender])
        if wrong := [
            i for i, pair in enumerate(zip(row, expected, strict=True)) if pair[0] != pair[1]
        ]:
            size = size_of(payloads[sender])
            chunk = plan.chunk_bytes(size)
            findings.append(
                [sender, wrong[0] * chunk, min(size, (wrong[-1] + 1) * chunk) - 1, size]
            )
    report = json.dumps(findings[:_MOST_FINDINGS]).encode() if findings else b""
    call.fail(_error(call, call.step("findings", report, EVERYBODY), hint))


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


def _fingerprint(sender: int, row: list[int]) -> int:
    return int.from_bytes(hashlib.blake2b(_pack([sender, *row]), digest_size=8).digest(), "little")
