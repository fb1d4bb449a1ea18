"""CPU data between hosts on a group that has only NCCL: it passes through each rank's GPU.

The digests are taken in host memory, so they cover both copies, and the CUDA module is not needed.
"""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from commcheck import _torch
from commcheck._buffers.cuda import Gpu, torch_arrays
from commcheck._buffers.cuda.views import refuse_capture
from commcheck._buffers.host import Bytes
from commcheck._comm import EVERYBODY, Call
from commcheck._transport.gpu.exchange import Exchange, spans_of
from commcheck._transport.gpu.lane import Lane
from commcheck._transport.gpu.own_gpu import own_gpu
from commcheck._transport.plan import Digests, Payloads, Plan, size_of
from commcheck._transport.point_to_point import digest

# What one collective carries, of all senders together. A rank's GPU holds up to four times this.
_STAGED_BYTES = 16 << 20
_ALIGNMENT = 512


def move_staged(call: Call, plan: Plan, payloads: Payloads) -> Digests:
    """Every rank takes part, also one that has nothing to send or receive."""
    comm, me = call.comm, call.comm.group_rank
    if "cuda" not in (backends := _torch.backend_names(comm.live_group())):
        raise TypeError(f"between hosts, the group needs a CPU or CUDA backend, not {backends}")
    device = own_gpu(comm.live_group())
    gpu = Gpu(torch_arrays, device, torch.cuda.current_stream(device))
    refuse_capture(torch_arrays, device, torch_arrays.handle(gpu.stream))
    width = max(1, _STAGED_BYTES // len(plan.senders()) // _ALIGNMENT) * _ALIGNMENT
    cut = partial(spans_of, width=width)
    cursors = {sender: _Cursor(parts) for sender, parts in payloads.items()}
    # Only a receiver knows how long the longest payload is before the round.
    bound = max(map(size_of, payloads.values()), default=0) if plan.receives(me) else 2 * width
    longest = 0

    def meet(note: bytes) -> Sequence[bytes]:
        nonlocal longest
        own = size_of(payloads.get(me, [])).to_bytes(7, "little")
        notes = call.step("stage", note + own, EVERYBODY)
        longest = max(int.from_bytes(each[1:], "little") for each in notes)
        return [each[:1] for each in notes]

    def load(start: int, row: torch.Tensor) -> None:
        for data, group_rank in cursors[me].pair_with(row) if me in cursors else ():
            torch_arrays.copy_from_host(group_rank, data)

    def move() -> Digests:
        backend = _torch.backend(comm.live_group(), "cuda")
        for _, _, rows in exchange.run(backend, longest, load):
            lane.drain(exchange.name)  # A copy would wait too, but could not say what for.
            for sender in rows.keys() & cursors.keys():
                for data, group_rank in cursors[sender].pair_with(rows[sender]):
                    torch_arrays.copy_to_host(group_rank, data)
        return {s: digest(parts, plan.chunk_bytes(size_of(parts))) for s, parts in payloads.items()}

    with Lane(call, gpu) as lane:
        exchange = lane.prepare(lambda: Exchange(lane, plan, me, cut, bound, {}), meet)
        return lane.run(move)


class _Cursor:
    """Goes through a payload's parts once, from end to end."""

    def __init__(self, parts: list[Bytes]) -> None:
        self._rest = [part for part in reversed(parts) if len(part)]

    def pair_with(self, row: torch.Tensor) -> Iterator[tuple[Bytes, torch.Tensor]]:
        """The next bytes, as many as fill `row`, each piece with its place there."""
        at, room = 0, len(row)
        while self._rest and at < room:
            part = self._rest.pop()
            piece, tail = part[: room - at], part[room - at :]
            if len(tail):
                self._rest.append(tail)
            yield piece, row[at : at + len(piece)]
            at += len(piece)
