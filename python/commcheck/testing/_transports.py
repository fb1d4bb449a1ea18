"""Transports that damage what one rank receives, each wrapped around a real one.

The damage comes before the receiver's own checksum, as on a bad link. What the rank passes on to
others stays intact, so the same ranks are hurt on every route.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch

from commcheck._buffers import Bytes, HostBuffer, as_tensor, host_digests
from commcheck._buffers.cuda import torch_arrays
from commcheck._comm import Call
from commcheck._native import host
from commcheck._ops import ordinary_calls
from commcheck._transport import (
    Digests,
    GlooTransport,
    LinkTransport,
    Move,
    SharedMemoryTransport,
    messages_of,
    record_room,
)
from commcheck._transport.gpu import Load, Pipeline, Span

# Gets the sender's global rank and the next bytes of its payload, which it may change.
Damage: TypeAlias = Callable[[int, memoryview], None]


@contextmanager
def damaged_transports(damage: Damage | None) -> Iterator[None]:
    """Every rank must enter it, with None if it is to receive no damage.

    Small payloads then take a transport too, instead of riding in a record.
    """
    wrappers: dict[Any, Any] = {record_room: lambda *_: 0}
    if damage is not None:
        wrappers |= {wrapper.__base__: wrapper for wrapper in _wrappers(damage)}
    with ordinary_calls(), ExitStack() as undo:
        for real, wrapper in wrappers.items():
            _rebind(real.__name__, real, wrapper)
            undo.callback(_rebind, real.__name__, wrapper, real)
        yield


def _rebind(name: str, old: object, new: object) -> None:
    """In each of commcheck's private modules that has imported `old`."""
    for path, module in list(sys.modules.items()):
        if path.startswith("commcheck._") and module and vars(module).get(name) is old:
            setattr(module, name, new)


def _wrappers(damage: Damage) -> list[type]:
    """The staged transports are built on these, so they are covered too."""
    intact: WeakKeyDictionary[Call, dict[Move, HostBuffer]] = WeakKeyDictionary()

    class DamagedGloo(GlooTransport):
        def _exchange(self, backend: Any) -> Digests:
            copies, arrivals = intact.setdefault(self.call, {}), {}
            for move, buffer, origin, _ in self.hops:
                if origin is not None:
                    copy = copies[move] = HostBuffer(*map(np.empty_like, buffer.parts))
                    sender = self.call.comm.ranks[move.sender]
                    for (data, tensor), (spare, _) in zip(
                        messages_of(buffer), messages_of(copy), strict=True
                    ):
                        arrivals[tensor.data_ptr()] = _Arrival(sender, spare, data)
            return super()._exchange(_DamagedBackend(backend, arrivals, damage))

    class DamagedLinks(LinkTransport):
        def run(self) -> Digests:
            arriving = [hop for hop in self.hops if hop.origin is not None]
            digests, copies = super().run(), intact.setdefault(self.call, {})
            for move, buffer, _, _ in arriving:
                copies[move] = HostBuffer(*map(np.copy, buffer.parts))
                for part in buffer.parts:
                    damage(self.call.comm.ranks[move.sender], part.data)
                digests[move] = host_digests(buffer.parts, self.plan.chunk_size(move))
            return digests

    class DamagedSharedMemory(SharedMemoryTransport):
        def run(self) -> Digests:
            passed_on = intact.pop(self.call, {})
            self.hops = [
                hop._replace(buffer=passed_on.get(hop.move, hop.buffer)) if hop.targets else hop
                for hop in self.hops
            ]
            digests = super().run()
            # All readers share the writer's ring, so one reader's damage needs a ring of its own.
            for move, buffer, origin, _ in self.hops:
                if origin is not None:
                    damaged = [part.copy() for part in buffer.parts]
                    for part in damaged:
                        damage(self.call.comm.ranks[move.sender], part.data)
                    if not all(map(np.array_equal, damaged, buffer.parts)):
                        digests[move] = _stream_to_self(damaged, buffer, self.plan.chunk_size(move))
            return digests

    class DamagedPipeline(Pipeline):
        def run(self, load: Load) -> Iterator[Span]:
            for span in super().run(load):
                start, stop, rows = span
                for move in self._plan.moves:
                    if move.sender != self._me and start < move.size:
                        arrived = rows[move] if move in rows else self._direct[move][start:stop]
                        data = np.empty(len(arrived), np.uint8)
                        torch_arrays.copy_to_host(arrived, data)
                        damage(self._worker.call.comm.ranks[move.sender], data.data)
                        torch_arrays.copy_from_host(arrived, data)
                yield span

    return [DamagedGloo, DamagedLinks, DamagedSharedMemory, DamagedPipeline]


def _stream_to_self(source: list[Bytes], destination: HostBuffer, chunk_size: int) -> list[int]:
    """Returns the reader's digests."""
    name = f"/commcheck-{os.urandom(8).hex()}"
    segments = [host.Segment(name, 2, seat, 0) for seat in (0, 1)]
    segments[0].unlink()
    writing, reading = (host.SegmentRounds(segment, [0, 1]) for segment in segments)
    writer = host.Stream(writing, [(0, [1], 0, source, chunk_size)])
    reader = host.Stream(reading, [(0, [], 0, destination.parts, chunk_size)])
    while not reader.pump(0):
        writer.pump(0)
    return reader.digests()[0]


class _Arrival(NamedTuple):
    sender: int  # a global rank
    intact: Bytes
    destination: Bytes


class _DamagedReceive(NamedTuple):
    work: Any
    arrival: _Arrival
    damage: Damage

    def wait(self, timeout: timedelta) -> None:
        self.work.wait(timeout)
        sender, intact, destination = self.arrival
        destination[:] = intact
        self.damage(sender, destination.data)


class _DamagedBackend(NamedTuple):
    real: Any
    arrivals: Mapping[int, _Arrival]  # by the destination's address
    damage: Damage

    def recv(self, tensors: list[torch.Tensor], origin: int, tag: int) -> _DamagedReceive:
        arrival = self.arrivals[tensors[0].data_ptr()]
        work = self.real.recv([as_tensor(arrival.intact)], origin, tag)
        return _DamagedReceive(work, arrival, self.damage)

    def send(self, tensors: list[torch.Tensor], target: int, tag: int) -> Any:
        if arrival := self.arrivals.get(tensors[0].data_ptr()):
            tensors = [as_tensor(arrival.intact)]
        return self.real.send(tensors, target, tag)
