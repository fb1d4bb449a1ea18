"""The transfer of CUDA arrays, from the round that starts it to the one that confirms it."""

from collections.abc import Callable, Mapping

import numpy as np

from commcheck import _hooks, _torch
from commcheck._agreement import Call
from commcheck._cuda import DeviceBytes, Gpu, wait_for_gpu
from commcheck._cuda.self_test import trusted_kernel
from commcheck._transfer.confirmation import confirm
from commcheck._transfer.gpu.checksums import digests_of
from commcheck._transfer.gpu.lane import Lane, Meet
from commcheck._transfer.gpu.over_host import OverHost
from commcheck._transfer.gpu.over_nccl import OverNccl
from commcheck._transfer.plan import Digests, Plan


def transfer_arrays(
    call: Call,
    plan: Plan,
    gpu: Gpu,
    sizes: Mapping[int, int],
    allocate: Callable[[], Mapping[int, DeviceBytes]],
    meet: Meet,
) -> None:
    """`sizes` has the bytes of every sender, and `allocate` gives this rank's ends of the links."""
    if call.session.size == 1:
        meet(b"")
        with gpu.library.on_stream(gpu.device, gpu.stream):
            allocate()
            # A rank on its own has no time-out unless the user set one.
            deadline = call.started + call.timeout if call.timeout else None
            wait_for_gpu(gpu.library.mark(gpu.device), gpu.device, deadline)
        return
    sizes = {sender: size for sender, size in sizes.items() if size and plan.readers(sender)}
    backends = _torch.backend_names(call.session.live_group())
    route = OverHost if "cpu" in backends and backends.get("cuda", "gloo") == "gloo" else OverNccl
    views: dict[int, DeviceBytes] = {}

    def prepare() -> OverHost | OverNccl:
        trusted_kernel(gpu.library, gpu.device, None)  # Its first use allocates and loads code.
        views.update((sender, view) for sender, view in allocate().items() if sender in sizes)
        return route(call, lane, plan, views, max(sizes.values(), default=0))

    with Lane(call, gpu) as lane:
        digests = lane.prepare(prepare, meet).move()
        if _hooks.on_receive:
            digests |= lane.run(lambda: _apply_hooks(call, lane, plan, views))
    lengths = {sender: [range(size)] for sender, size in sizes.items()}
    confirm(call, plan, lengths, digests, route.hint)


def _apply_hooks(call: Call, lane: Lane, plan: Plan, views: Mapping[int, DeviceBytes]) -> Digests:
    """Lets a test's fault change what has arrived in device memory."""
    library, session = lane.gpu.library, call.session
    received = {sender: view for sender, view in views.items() if sender != session.place}
    for sender, view in received.items():
        data = np.empty(view.size, np.uint8)
        library.copy_to_host(view.flat(), data)
        for hook in _hooks.on_receive:
            hook(session.ranks[sender], data.data)
        library.copy_from_host(view.flat(), data)
        lane.drain("a copy")
    return digests_of(lane, plan, received)
