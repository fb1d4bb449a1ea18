"""Hops between hosts, by send and receive on the user's group.

A stray plain collective cannot meet a tagged message, as it would meet a broadcast.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

from commcheck import _torch
from commcheck._base import Future, name_exception, name_ranks
from commcheck._buffers import Bytes, HostBuffer, host, host_digests
from commcheck._comm import TransferFailed
from commcheck._transport.interface import Digests, Hop, Transport

_TAG = 0x636F6D6D
# Small enough to be checksummed from the cache while the next one is in flight.
_MESSAGE_BYTES = 4 << 20
# The backend's own time-out would close its connections, and counts suspended time.
_NO_TIMEOUT = timedelta(days=20)


class GlooTransport(Transport):
    """Both ends of a link must list its hops in the same order."""

    def run(self) -> Digests:
        comm = self.call.comm
        future = Future(lambda: self._exchange(_torch.backend(comm.live_group(), "cpu")))

        def finished(seconds: float) -> bool:
            if not future.wait(seconds):
                return False
            try:
                future.result()
            except Exception as error:
                raise TransferFailed(name_exception(error)) from None
            return True

        self.call.move(describe_hops(comm.ranks, self.hops), finished)
        return future.result()

    def _exchange(self, backend: Any) -> Digests:
        # With every receive posted first, no sender waits for a receiver to get round to it.
        posted = [
            [
                (data, tensor, None if origin is None else backend.recv([tensor], origin, _TAG))
                for data, tensor in messages_of(buffer)
            ]
            for _, buffer, origin, _ in self.hops
        ]
        sends: list[Any] = []

        def pass_on(hop: Hop, messages: list[tuple[Bytes, Any, Any]]) -> Iterator[Bytes]:
            for data, tensor, receive in messages:
                if receive is not None:
                    receive.wait(_NO_TIMEOUT)
                sends.extend(backend.send([tensor], target, _TAG) for target in hop.targets)
                yield data

        digests = {
            hop.move: host_digests(pass_on(hop, messages), self.plan.chunk_size(hop.move))
            for hop, messages in zip(self.hops, posted, strict=True)
        }
        for send in sends:
            send.wait(_NO_TIMEOUT)
        return digests


def describe_hops(ranks: Sequence[int], hops: Sequence[Hop]) -> str:
    origins = tuple([ranks[hop.origin] for hop in hops if hop.origin is not None])
    return _describe(origins, tuple([ranks[target] for hop in hops for target in hop.targets]))


@functools.lru_cache(maxsize=64)
def _describe(origins: tuple[int, ...], targets: tuple[int, ...]) -> str:
    sides = [("receiving from", origins), ("sending to", targets)]
    return " and ".join(f"{verb} {name_ranks(ranks)}" for verb, ranks in sides if ranks)


def messages_of(buffer: HostBuffer) -> Iterator[tuple[Bytes, Any]]:
    for part in buffer.parts:
        for start in range(0, len(part), _MESSAGE_BYTES):
            data = part[start : start + _MESSAGE_BYTES]
            yield data, host.as_tensor(data)
