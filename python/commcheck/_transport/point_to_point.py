"""The part of a transfer that goes through the user's group, by send and receive.

A stray plain collective cannot meet a tagged message, as it would meet a broadcast.
"""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from commcheck import _torch
from commcheck._base.text import name_exception, name_ranks
from commcheck._buffers import host
from commcheck._buffers.host import Bytes
from commcheck._comm import Call, Future, TransferFailed
from commcheck._native import crc32c
from commcheck._transport.plan import Digests, Payloads, Plan, size_of

_TAG = 0x636F6D6D
# Small enough to be checksummed from the cache while the next one is in flight.
_MESSAGE_BYTES = 4 << 20
# The backend's own time-out would close its connections, and counts suspended time.
_PATIENCE = timedelta(days=20)


class Hop(NamedTuple):
    """This rank's part in moving one sender's payload."""

    sender: int
    origin: int | None  # whom this rank gets it from
    targets: Sequence[int]


def relay(call: Call, plan: Plan, payloads: Payloads, hops: Sequence[Hop]) -> Digests:
    """Both ends of a link must list their hops in the same order."""
    if not hops:
        return {}
    comm = call.comm
    job = Future(
        lambda: run_hops(call, _torch.backend(comm.live_group(), "cpu"), plan, payloads, hops)
    )

    def finished(seconds: float) -> bool:
        if not job.wait(seconds):
            return False
        try:
            job.result()
        except Exception as error:
            raise TransferFailed(name_exception(error)) from None
        return True

    origins = [comm.ranks[hop.origin] for hop in hops if hop.origin is not None]
    targets = [comm.ranks[target] for hop in hops for target in hop.targets]
    parts = [("receiving from", origins), ("sending to", targets)]
    call.move(
        " and ".join(f"{verb} {name_ranks(ranks)}" for verb, ranks in parts if ranks), finished
    )
    return job.result()


def digest(parts: list[Bytes], chunk_bytes: int) -> list[int]:
    digester = _Digester(chunk_bytes)
    for part in parts:
        digester.add(part)
    return digester.row


class _Digester:
    def __init__(self, chunk_bytes: int) -> None:
        self.row: list[int] = []
        self._chunk_bytes = chunk_bytes
        self._room = 0  # in the last chunk

    def add(self, part: Bytes) -> None:
        rest = part.data
        while rest:
            if not self._room:
                self.row.append(0)
                self._room = self._chunk_bytes
            head, rest = rest[: self._room], rest[self._room :]
            self.row[-1] = crc32c.extend(head, self.row[-1])
            self._room -= len(head)


def messages_of(parts: list[Bytes]) -> Iterator[tuple[Bytes, Any]]:
    for part in parts:
        for start in range(0, len(part), _MESSAGE_BYTES):
            data = part[start : start + _MESSAGE_BYTES]
            yield data, host.as_tensor(data)


def run_hops(
    call: Call, backend: Any, plan: Plan, payloads: Payloads, hops: Sequence[Hop]
) -> Digests:
    """Blocks, so it runs in a job."""
    # With every receive posted first, no sender waits for a receiver to get round to it.
    posted = [
        [
            (data, tensor, None if origin is None else backend.recv([tensor], origin, _TAG))
            for data, tensor in messages_of(payloads[sender])
        ]
        for sender, origin, _ in hops
    ]
    sends, digests = [], {}
    for hop, messages in zip(hops, posted, strict=True):
        digester = _Digester(plan.chunk_bytes(size_of(payloads[hop.sender])))
        for data, tensor, receive in messages:
            if receive is not None:
                receive.wait(_PATIENCE)
            sends += [backend.send([tensor], target, _TAG) for target in hop.targets]
            digester.add(data)
        digests[hop.sender] = digester.row
    for send in sends:
        send.wait(_PATIENCE)
    return digests
