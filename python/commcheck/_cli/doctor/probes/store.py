"""Hosts the job's store, as its rank 0 would, until doctor ends."""

import signal
from collections.abc import Callable

import torch.distributed as dist


def run(emit: Callable[..., None], port: int, key: str) -> None:
    emit(step=f"starting a store on port {port}")
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
    store.set(key, "1")
    store.get(key)  # `set` is not acknowledged
    emit(port=store.port)
    while True:
        signal.pause()
