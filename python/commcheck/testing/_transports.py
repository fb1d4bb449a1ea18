"""Transports that damage what one rank receives, each wrapped around a real one.

The damage comes before the receiver's own checksum, as on a bad link. What the rank passes on to
others stays intact, so the same ranks are hurt on every route.
"""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
import torch

from commcheck._buffers import host as _arrays
from commcheck._buffers.cuda import torch_arrays
from commcheck._buffers.host import Bytes
from commcheck._comm import Call, small_broadcast
from commcheck._native import host
from commcheck._transport import record_room
from commcheck._transport.gpu.exchange import Exchange, Stretch
from commcheck._transport.gpu.staging import move_staged
from commcheck._transport.plan import Digests, Payloads, Plan, size_of
from commcheck._transport.point_to_point import Hop, messages_of, run_hops
from commcheck._transport.shared_memory import stream

# Gets the sender's global rank and the next bytes of its payload, which it may change.
Damage: TypeAlias = Callable[[int, memoryview], None]


@contextmanager
def damaged_transports(damage: Damage | None) -> Iterator[None]:
    """Every rank must enter it, with None if it is to receive no damage.

    Small payloads then take a transport too, instead of riding in a record.
    """
    wrappers: dict[Any, Any] = {record_room: lambda *_: 0, small_broadcast: lambda *_: None}
    if damage is not None:
        on_host, on_gpu = _HostTransports(damage), _GpuTransport(damage)
        wrappers |= {stream: on_host.stream, run_hops: on_host.run_hops}
        wrappers |= {move_staged: on_gpu.move_staged, Exchange: on_gpu.exchange_type()}
    with ExitStack() as undo:
        for real, wrapper in wrappers.items():
            _rebind(real.__name__, real, wrapper)
            undo.callback(_rebind, real.__name__, wrapper, real)
        yield


def _rebind(name: str, old: object, new: object) -> None:
    """In each of commcheck's modules that has imported `old`, apart from this one."""
    for path, module in list(sys.modules.items()):
        if path.startswith("commcheck._") and module and vars(module).get(name) is old:
            setattr(module, name, new)


class _HostTransports:
    """Shared memory, and send and receive. CUDA arrays on Gloo pass through both too."""

    def __init__(self, damage: Damage) -> None:
        self._damage = damage
        self._intact: WeakKeyDictionary[Call, Payloads] = WeakKeyDictionary()

    def run_hops(
        self, call: Call, backend: Any, plan: Plan, payloads: Payloads, hops: Sequence[Hop]
    ) -> Digests:
        senders = [hop.sender for hop in hops if hop.origin is not None]
        intact = self._intact[call] = {s: list(map(np.empty_like, payloads[s])) for s in senders}
        arrivals = {
            tensor.data_ptr(): _Arrival(call.comm.ranks[sender], copy, data)
            for sender in senders
            for (data, tensor), (copy, _) in zip(
                messages_of(payloads[sender]), messages_of(intact[sender]), strict=True
            )
        }
        return run_hops(call, _Backend(backend, arrivals, self._damage), plan, payloads, hops)

    def stream(
        self,
        call: Call,
        plan: Plan,
        payloads: Payloads,
        writers: dict[int, int],
        readers: list[int],
    ) -> Digests:
        comm = call.comm
        passed_on = {s: parts for s, parts in self._intact.pop(call, {}).items() if s in writers}
        digests = stream(call, plan, {**payloads, **passed_on}, writers, readers)
        # All readers share the writer's ring, so one reader's damage needs a ring of its own.
        for sender in [sender for sender in digests if writers[sender] != comm.group_rank]:
            parts = payloads[sender]
            damaged = [part.copy() for part in parts]
            for part in damaged:
                self._damage(comm.ranks[sender], part.data)
            if not all(map(np.array_equal, damaged, parts)):
                digests[sender] = _stream_to_self(damaged, parts, plan.chunk_bytes(size_of(parts)))
        return digests


def _stream_to_self(source: list[Bytes], destination: list[Bytes], chunk_bytes: int) -> list[int]:
    """Returns the reader's digests."""
    name = f"/commcheck-{os.urandom(8).hex()}"
    segments = [host.Segment(name, 2, seat, 0) for seat in (0, 1)]
    segments[0].unlink()
    writing, reading = (host.SegmentRounds(segment, [0, 1]) for segment in segments)
    writer = host.Stream(writing, [(0, source, chunk_bytes)], [1])
    reader = host.Stream(reading, [(0, destination, chunk_bytes)], [])
    while not reader.pump(0):
        writer.pump(0)
    return reader.digests()[0]


class _Arrival(NamedTuple):
    sender: int  # a global rank
    intact: Bytes
    destination: Bytes


class _Receive(NamedTuple):
    work: Any
    arrival: _Arrival
    damage: Damage

    def wait(self, timeout: timedelta) -> None:
        self.work.wait(timeout)
        sender, intact, destination = self.arrival
        destination[:] = intact
        self.damage(sender, destination.data)


class _Backend(NamedTuple):
    real: Any
    arrivals: Mapping[int, _Arrival]  # by the destination's address
    damage: Damage

    def recv(self, tensors: list[torch.Tensor], origin: int, tag: int) -> _Receive:
        arrival = self.arrivals[tensors[0].data_ptr()]
        work = self.real.recv([_arrays.as_tensor(arrival.intact)], origin, tag)
        return _Receive(work, arrival, self.damage)

    def send(self, tensors: list[torch.Tensor], target: int, tag: int) -> Any:
        if arrival := self.arrivals.get(tensors[0].data_ptr()):
            tensors = [_arrays.as_tensor(arrival.intact)]
        return self.real.send(tensors, target, tag)


class _GpuTransport:
    """A GPU backend's collectives. The damage is done in device memory."""

    def __init__(self, damage: Damage) -> None:
        self._damage = damage
        # An exchange does not know where a payload in host memory ends and its padding begins.
        self._staged: WeakKeyDictionary[Call, dict[int, int]] = WeakKeyDictionary()

    def move_staged(self, call: Call, plan: Plan, payloads: Payloads) -> Digests:
        self._staged[call] = {sender: size_of(parts) for sender, parts in payloads.items()}
        return move_staged(call, plan, payloads)

    def exchange_type(self) -> type[Exchange]:
        damage, staged = self._damage, self._staged

        class DamagedExchange(Exchange):
            def run(self, *arguments: Any) -> Iterator[Stretch]:
                call = self._lane.call
                sizes = staged.pop(call, self._sizes)
                for stretch in super().run(*arguments):
                    start, stop, rows = stretch
                    for sender, size in sizes.items():
                        if sender != self._me and start < size:
                            row = rows[sender] if sender in rows else self._direct[sender][start:]
                            arrived = row[: min(stop, size) - start]
                            _damage_on_gpu(damage, call.comm.ranks[sender], arrived)
                    yield stretch

        return DamagedExchange


def _damage_on_gpu(damage: Damage, sender: int, arrived: torch.Tensor) -> None:
    data = np.empty(len(arrived), np.uint8)
    torch_arrays.copy_to_host(arrived, data)
    damage(sender, data.data)
    torch_arrays.copy_from_host(arrived, data)
