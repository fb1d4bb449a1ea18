"""Gives the stores of every release the requests and the second connections of the latest."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from commcheck._torch.stores import prefixes
from commcheck._torch.stores.local_clients import FileStoreClient, HashStoreClient
from commcheck._torch.stores.tcp_client import RawStoreClient


class PrefixedClient:
    """The requests of a c10d store that commcheck uses. Like those, they raise RuntimeError."""

    def __init__(self, client: Any, prefix: str = "") -> None:
        self.client = client
        self.prefix = prefix

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda key, *values: self._request(name, self.prefix + key, *values)

    def check(self, keys: list[str]) -> bool:
        return bool(self._request("check", [self.prefix + key for key in keys]))

    def wait(self, keys: list[str], timeout: timedelta) -> None:
        """It may take longer than `timeout`, as torch's does while the server is stopped."""
        self._request("wait", [self.prefix + key for key in keys])

    def close(self) -> None:
        self.client.close()

    def _request(self, name: str, *arguments: object) -> Any:
        with _as_torchs_error():
            return getattr(self.client, name)(*arguments)


class _OldStore:
    """A store without `clone`. It makes no request until it gets one."""

    def __init__(self, store: Any) -> None:
        self.store = store  # keeps alive a server that this process hosts
        self._prefix = prefixes.known_prefix(store)
        self._own: PrefixedClient | None = None
        self._lock = threading.RLock()

    def __getattr__(self, name: str) -> Any:
        with self._lock:
            self._own = self._own or self.clone()
        return getattr(self._own, name)

    def clone(self) -> PrefixedClient:
        with _as_torchs_error():
            client = _client_of(prefixes.without_prefixes(self.store))
            if self._prefix is None:
                self._prefix = prefixes.find_prefix(self.store, client)
        return PrefixedClient(client, self._prefix)


@contextlib.contextmanager
def _as_torchs_error() -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise RuntimeError(str(error)) from None


def _client_of(store: Any) -> Any:
    dist = sys.modules["torch.distributed"]
    if isinstance(store, dist.FileStore):
        return FileStoreClient(store)
    if isinstance(store, dist.HashStore):
        return HashStoreClient(store)
    connection = socket.create_connection((store.host, store.port), None)
    return RawStoreClient(connection, validates=hasattr(store, "libuvBackend"))  # came together


@functools.cache
def _uncloned_kinds() -> tuple[type, ...]:
    dist = sys.modules["torch.distributed"]
    return () if hasattr(dist.Store, "clone") else (dist.TCPStore, dist.FileStore, dist.HashStore)


def usable(store: Any) -> Any:
    """`store`, or what stands for it, with `clone`, `check` and a safe `compare_set`.

    Its keys are found through another result of this function, and perhaps not through `store`.
    """
    bottom = prefixes.without_prefixes(store)
    is_old = "torch.distributed" in sys.modules and isinstance(bottom, _uncloned_kinds())
    return _OldStore(store) if is_old else store


def ping(store: Any) -> None:
    """Makes a request on the program's own connection, for a result of `usable`."""
    if isinstance(store, _OldStore) and tcp_address(store):
        store.store.num_keys()
    else:
        store.check(["commcheck/"])


def tcp_address(store: Any) -> tuple[str, int] | None:
    """The server's host and port, if there is a TCPStore under the prefixes."""
    store = prefixes.without_prefixes(store.store if isinstance(store, _OldStore) else store)
    # `commcheck status` has a client of its own, and no torch.
    is_tcp = isinstance(store, getattr(sys.modules.get("torch.distributed"), "TCPStore", ()))
    return (store.host, store.port) if is_tcp else None


def of_default_group(client: Any) -> Any:
    """The default group's keys, given a connection to the store that init_process_group made."""
    if isinstance(client, PrefixedClient | _OldStore):
        return PrefixedClient(client, prefixes.USUAL_PREFIX)
    dist = sys.modules["torch.distributed"]
    return dist.PrefixStore(prefixes.USUAL_PREFIX.removesuffix("/"), client)


def serve_from(listener: socket.socket, *arguments: Any, **options: Any) -> Any:
    """`TCPStore(...)`, as a server that takes `listener` over."""
    from torch.distributed import TCPStore

    options["master_listen_fd"] = listener.detach()
    wanted = options.pop("use_libuv", os.environ.get("USE_LIBUV", "1") == "1")
    # libuv takes a socket since the release that brought `clone`. Trying earlier logs an error.
    if wanted and hasattr(TCPStore, "clone"):
        with contextlib.suppress(NotImplementedError):  # a pre-release in between
            return TCPStore(*arguments, **options)
    return TCPStore(*arguments, **options | {"use_libuv": False})
