"""The transfer of CUDA arrays, from the round that starts it to the one that confirms it."""

from collections.abc import Callable, Mapping

from commcheck import _torch
from commcheck._buffers.cuda import DeviceBytes, Gpu, wait_for_gpu
from commcheck._buffers.cuda.self_test import trusted_kernel
from commcheck._comm import Call
from commcheck._transport.confirmation import confirm
from commcheck._transport.gpu.lane import Lane, Meet
from commcheck._transport.gpu.over_host import OverHost
from commcheck._transport.gpu.over_nccl import OverNccl
from commcheck._transport.plan import Plan


def transfer_arrays(
    call: Call,
    plan: Plan,
    gpu: Gpu,
    sizes: Mapping[int, int],
    allocate: Callable[[], Mapping[int, DeviceBytes]],
    meet: Meet,
) -> None:
    """`sizes` has the bytes of every sender, and `allocate` gives this rank's ends of the links."""
    if call.comm.size == 1:
        meet(b"")
        with gpu.library.on_stream(gpu.device, gpu.stream):
            allocate()
            # A rank on its own has no time-out unless the user set one.
            deadline = call.started + call.timeout if call.timeout else None
            wait_for_gpu(gpu.library.mark(gpu.device), gpu.device, deadline)
        return
    sizes = {sender: size for sender, size in sizes.items() if size and plan.readers(sender)}
    backends = _torch.backend_names(call.comm.live_group())
    route = OverHost if "cpu" in backends and backends.get("cuda", "gloo") == "gloo" else OverNccl
    views: dict[int, DeviceBytes] = {}

    def prepare() -> OverHost | OverNccl:
        trusted_kernel(gpu.library, gpu.device, None)  # Its first use allocates and loads code.
        views.update((sender, view) for sender, view in allocate().items() if sender in sizes)
        return route(call, lane, plan, views, max(sizes.values(), default=0))

    with Lane(call, gpu) as lane:
        digests = lane.prepare(prepare, meet).move()
    lengths = {sender: [range(size)] for sender, size in sizes.items()}
    confirm(call, plan, lengths, digests, route.hint)
