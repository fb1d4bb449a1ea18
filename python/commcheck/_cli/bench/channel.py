"""The ranks' own messages. They go through the store, not through the collectives under test."""

import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commcheck._base.launcher import LOOPBACK
from commcheck._cli.bench.findings import ERROR, Abort
from commcheck._cli.bench.placement import Placement
from commcheck._cli.envelope import DamagedError, seal, unseal

# The watchdog ends a wait, and can say why; torch's own time-outs must not come first.
NEVER = timedelta(days=7)

_ATTEMPTS = 5


def obstacle(place: Placement) -> str | None:
    """Why the store cannot be reached yet. torch's own retries are slow and print C++ stacks."""
    try:
        socket.create_connection((place.address, place.port), timeout=2).close()
    except (OSError, UnicodeError) as error:
        return str(error)
    return None


def open_store(place: Placement) -> Any:
    listener = place.listener
    if place.hosts_store and listener is None and place.address == LOOPBACK:
        listener = socket.create_server((LOOPBACK, place.port), backlog=socket.SOMAXCONN)
    return dist.TCPStore(
        place.address,
        place.port,
        is_master=place.hosts_store,
        timeout=NEVER,
        wait_for_workers=False,
        master_listen_fd=listener.detach() if listener and place.hosts_store else None,
    )


def write(store: dist.Store, key: str, value: Any) -> None:
    data = seal(value)
    for _ in range(_ATTEMPTS):
        store.set(key, data)
        if store.get(key) == data:
            return
    raise Abort(ERROR, "messages to the store keep arriving corrupted")


def read(store: dist.Store, key: str) -> Any:
    for _ in range(_ATTEMPTS):
        try:
            return unseal(store.get(key))
        except DamagedError:
            time.sleep(0.05)
    raise Abort(ERROR, "messages from the store keep arriving corrupted")


class Channel:
    def __init__(self, store: dist.Store, place: Placement, met: Callable[[int], None]) -> None:
        self._store = store
        self._place = place
        self._met = met
        self._round = 0

    def consult(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Every rank gives a value; rank 0 decides from them all; every rank gets its answer."""
        store, size = self._store, self._place.size
        self._round += 1
        full, answer = f"full/{self._round}", f"answer/{self._round}"
        write(store, f"value/{self._place.rank}", value)
        if store.add("arrivals", 1) % size == 0:
            store.set(full, "")
        if self._place.rank == 0:
            store.wait([full])
            write(store, answer, decide(self._read_all([f"value/{rank}" for rank in range(size)])))
            store.delete_key(full)
            store.delete_key(f"answer/{self._round - 1}")
        result = read(store, answer)
        self._met(self._round)
        return result

    def _read_all(self, keys: list[str]) -> list[Any]:
        try:
            return [unseal(data) for data in self._store.multi_get(keys)]
        except DamagedError:
            return [read(self._store, key) for key in keys]
