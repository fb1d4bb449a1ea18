"""A job's store as its ranks see it, from a process that does not import torch."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable
from typing import Any

from commcheck._base import Future, name_seconds
from commcheck._cli.doctor.rendezvous.store_client import RawStoreClient
from commcheck._status import JOB_KEY, Job, read_job
from commcheck._store import StoreClient, StoreLost

# Those of the default group: as init_process_group makes its store, and as it takes a given one.
_PREFIXES = "default_pg/0//", "0//"
_PATIENCE = 1.5


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host.removeprefix("[").removesuffix("]"), int(port)


class JobStore:
    """The methods of a c10d store that commcheck uses. Like those, they raise RuntimeError."""

    def __init__(self, address: tuple[str, int]) -> None:
        self._socket = socket.create_connection(address, _PATIENCE)
        self._lock = threading.Lock()
        self.prefix = ""
        try:
            self._client = RawStoreClient(self._socket)
        except OSError:
            self.close()
            raise
        self._socket.settimeout(None)  # a `Future` bounds each wait

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def request(key: str, *values: bytes) -> Any:
            try:
                with self._lock:
                    return getattr(self._client, name)(self.prefix + key, *values)
            except OSError as error:
                raise RuntimeError(str(error)) from None

        return request

    def close(self) -> None:
        self._socket.close()


def open_store(address: tuple[str, int]) -> tuple[JobStore, Job | None]:
    """The store, and the job that has last used it. Raises StoreLost."""

    def connect() -> tuple[JobStore, Job | None]:
        store = JobStore(address)
        with StoreClient(store).connect() as connection:
            for store.prefix in _PREFIXES:
                if job := read_job(connection.peek(JOB_KEY)):
                    break
        return store, job

    future = Future(connect)  # the name's look-up has no time limit
    try:
        if future.wait(_PATIENCE):
            return future.result()
    except TimeoutError:
        pass
    except (OSError, UnicodeError) as error:
        raise StoreLost(getattr(error, "strerror", None) or str(error)) from None
    raise StoreLost(f"it gave no answer in {name_seconds(_PATIENCE)}")
