"""The ranks' own messages. They go through the store, not through the collectives under test."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from commcheck._cli.bench.findings import ERROR, Abort
from commcheck._cli.bench.placement import Placement
from commcheck._protocol import seal, unseal

# The watchdog ends a wait, and can say why; torch's own time-outs must not come first.
NEVER = timedelta(days=7)

_ATTEMPTS = 5


def write(store: dist.Store, key: str, value: Any) -> None:
    data = seal([value], key)  # in a list, since None stands for damage
    for _ in range(_ATTEMPTS):
        store.set(key, data.decode())
        if store.get(key) == data:
            return
    raise Abort(ERROR, "messages to the store keep arriving corrupted")


def read(store: dist.Store, key: str) -> Any:
    for _ in range(_ATTEMPTS):
        if content := unseal(store.get(key), key):
            return content[0]
        time.sleep(0.05)
    raise Abort(ERROR, "messages from the store keep arriving corrupted")


class Coordinator:
    def __init__(
        self, store: dist.Store, placement: Placement, after_round: Callable[[int], None]
    ) -> None:
        self._store, self._placement, self._after_round = store, placement, after_round
        self._round = 0

    def consult(self, value: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Every rank gives a value; rank 0 decides from them all; every rank gets its answer."""
        store, size = self._store, self._placement.size
        self._round += 1
        full, answer = f"full/{self._round}", f"answer/{self._round}"
        write(store, f"value/{self._placement.rank}", value)
        if store.add("arrivals", 1) % size == 0:
            store.set(full, "")
        if self._placement.rank == 0:
            store.wait([full])
            write(store, answer, decide(self._read_all([f"value/{rank}" for rank in range(size)])))
            store.delete_key(full)
            store.delete_key(f"answer/{self._round - 1}")
        result = read(store, answer)
        self._after_round(self._round)
        return result

    def _read_all(self, keys: list[str]) -> list[Any]:
        contents = zip(keys, map(unseal, self._store.multi_get(keys), keys), strict=True)
        return [content[0] if content else read(self._store, key) for key, content in contents]
