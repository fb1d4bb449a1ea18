"""A real rendezvous, a checked broadcast and gather, and a plain all_reduce."""

import socket
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

import commcheck
from commcheck._torch import destroy_groups
from commcheck._torch.stores import serve_from

_ELEMENTS = 1 << 16  # many packets, so that a link that drops full-size ones shows


def run(
    emit: Callable[..., None],
    backend: str,
    store: tuple[str, int, str] | None,
    rank: int,
    size: int,
    gpu: int,
    seconds: float,
) -> None:
    timeout = timedelta(seconds=seconds)
    device = torch.device("cuda", gpu) if backend == "nccl" else torch.device("cpu")
    torch.set_num_threads(1)
    emit(step=f"the rendezvous on {backend}")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend, store=_connect(store, timeout), rank=rank, world_size=size, timeout=timeout
    )
    pattern = torch.arange(_ELEMENTS, device=device)

    emit(step="a checked broadcast")
    values = pattern.clone() if rank == 0 else torch.zeros_like(pattern)
    _expect(commcheck.safe_broadcast(values), pattern)

    emit(step="a checked gather")
    parts = commcheck.safe_gather(pattern[:1024] + rank)
    for sender, part in enumerate(parts or []):
        _expect(part, pattern[:1024] + sender)

    emit(step="a plain all_reduce")
    total = pattern + rank
    dist.all_reduce(total)
    _expect(total, pattern * size + size * (size - 1) // 2)

    emit(step="closing the process group")
    commcheck.safe_barrier()
    destroy_groups()


def _connect(store: tuple[str, int, str] | None, timeout: timedelta) -> dist.Store:
    if store is None:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        server: dist.Store = serve_from(listener, "127.0.0.1", port, 1, True, timeout)
        return server
    address, port, prefix = store
    return dist.PrefixStore(f"{prefix}/group", dist.TCPStore(address, port, timeout=timeout))


def _expect(actual: torch.Tensor, expected: torch.Tensor) -> None:
    if wrong := int((actual != expected).sum()):
        raise ArithmeticError(f"{wrong} of {expected.numel()} values are wrong")
