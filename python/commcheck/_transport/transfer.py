"""One transfer: allocate, meet, move by the transport that suits, confirm."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from commcheck import _torch
from commcheck._comm import Call, Communicator
from commcheck._protocol import EVERYBODY, NOBODY
from commcheck._transport.confirmation import confirm
from commcheck._transport.interface import Hop, Meet, Transport
from commcheck._transport.plan import CollectiveName, Plan
from commcheck._transport.routing import HostTransport, links_for

T = TypeVar("T")

# Links spare a group without Gloo the way through the GPU, but NCCL's network may be far faster.
_MOST_PAST_NCCL = 256 << 10

# The Buffer that this rank's moves are slices of, and by sender, those that it receives in.
Buffers: TypeAlias = tuple[Any, Mapping[int, Any]]


def record_room(call: Call, collective: CollectiveName) -> int:
    """The most bytes that ride in a sender's record, and so need no transport."""
    return call.comm.rounds.max_payload if collective == "broadcast" else call.comm.share


def transfer(
    call: Call,
    plan: Plan,
    allocate: Callable[[], Buffers],
    meet: Meet,
    gpu: Any = None,
    hint: str = "",
) -> None:
    """Carries out `plan` on buffers in host memory, or on `gpu`.

    `allocate` runs before the round `meet`, so that a rank without the memory fails before any
    other sends. On a GPU it runs on another thread, after the work that the stream holds. `hint`
    tells the reader of a CorruptionError which bytes these are.
    """
    transport: Transport
    if gpu is not None:
        from commcheck._transport.gpu import prepare_cuda, run_alone

        if call.comm.size == 1:
            run_alone(call, gpu, allocate, meet)
            return
        transport = prepare_cuda(call, plan, gpu, lambda: _hops(call, plan, allocate()), meet)
    elif plan.longest <= record_room(call, plan.collective) and not plan.sliced:
        return _send_in_records(call, plan, allocate(), meet)
    else:
        hops = _hops(call, plan, allocate())
        meet(b"", NOBODY)
        transport = _host_transport(call, plan, hops)
    confirm(call, plan, transport.run(), f"{hint} {transport.hint}".strip())


def run_locally(call: Call, gpu: Any, work: Callable[[], T]) -> T:
    """Work between transfers, which all ranks do. On a GPU it can block, so a round follows."""
    if gpu is None:
        return work()
    from commcheck._transport.gpu import run_on_gpu

    return run_on_gpu(call, gpu, work)


def _hops(call: Call, plan: Plan, buffers: Buffers) -> list[Hop]:
    me, (source, destinations) = call.comm.group_rank, buffers
    return [
        Hop.of(move, me, source.part(move.slice.start, move.slice.stop))
        if move.sender == me
        else Hop.of(move, me, destinations[move.sender])
        for move in plan.moves
    ]


def _send_in_records(call: Call, plan: Plan, buffers: Buffers, meet: Meet) -> None:
    """Records have their own checksum, so the one round is enough."""
    me, (source, destinations) = call.comm.group_rank, buffers
    own = b""
    for move in plan.moves:
        if move.sender == me:
            own = source.tobytes()
    only = plan.root if plan.collective == "broadcast" else None
    payloads = meet(own, EVERYBODY if only is None else only)
    for move in plan.moves:
        if move.sender != me:
            destinations[move.sender].fill(payloads[move.sender if only is None else 0])


def needs_staging(comm: Communicator, plan: Plan) -> bool:
    """Whether host memory must pass the GPU. A group knows its hosts only after its first round."""
    if len(comm.hosts) == 1 or (plan.longest <= _MOST_PAST_NCCL and links_for(comm, plan)):
        return False
    return "cpu" not in _torch.backend_names(comm.live_group())


def _host_transport(call: Call, plan: Plan, hops: list[Hop]) -> Transport:
    if needs_staging(call.comm, plan):
        from commcheck._transport.gpu import prepare_staged

        return prepare_staged(call, plan, hops)
    return HostTransport(call, plan, hops)
