"""A job's store as its ranks see it, from a process that does not import torch."""

from __future__ import annotations

import socket

from commcheck._base import Future, name_seconds
from commcheck._status import JOB_KEY, Job, read_job
from commcheck._store import StoreClient, StoreLost
from commcheck._torch.stores import (
    PREFIX_IN_GIVEN_STORE,
    USUAL_PREFIX,
    PrefixedClient,
    RawStoreClient,
)

_PATIENCE = 1.5


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not (host and port.isascii() and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return host.removeprefix("[").removesuffix("]"), int(port)


def open_store(address: tuple[str, int]) -> tuple[PrefixedClient, Job | None]:
    """The store, and the job that has last used it. Raises StoreLost."""

    def connect() -> tuple[PrefixedClient, Job | None]:
        client = RawStoreClient(socket.create_connection(address, _PATIENCE))
        client.set_timeout(None)  # a `Future` bounds each wait
        store = PrefixedClient(client)
        with StoreClient(store).connect() as connection:
            for store.prefix in (USUAL_PREFIX, PREFIX_IN_GIVEN_STORE):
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
