"""The job's c10d store. Any request can block for ever, so requests are made in a `Future`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from commcheck import _torch
from commcheck._base import Future, clip, name_seconds, timings

T = TypeVar("T")

_PREFIX = "commcheck/"
_ABSENT = b"?"
# torch warns at each time-out, and counts milliseconds in 31 bits.
_LONG = timedelta(days=20)


class StoreLost(Exception):
    """The store is gone or silent."""


class StoreClient:
    """Connections to the store. Holding this keeps alive a server that this process hosts.

    The server looks up the name of each new connection on its only thread. So requests share one
    that is made early, and only work that waits for a key has a dedicated one.
    """

    def __init__(self, store: Any, on_end: Callable[[], None] | None = None) -> None:
        self._store = _torch.stores.usable(store)
        self._on_end = on_end
        self._shared: Any = None
        self._spare: list[Any] = []
        self._connecting = threading.Lock()
        self._probing: Future[None] | None = None
        self._silent = False
        address = _torch.stores.tcp_address(store)
        self.host = address[0] if address else ""
        self.port = address[1] if address else None
        self.lost = ""  # why no more requests are made
        self.ended = False  # a request has failed, so the server is gone for good
        self.closed = threading.Event()

    @contextlib.contextmanager
    def connect(self, dedicated: bool = True) -> Iterator[Connection]:
        """Requests on one connection reach the store in order."""
        connection = Connection(self)
        try:
            connection.client = self._shared_client()
            if dedicated and self.port is not None and (own := self._dedicated_client()):
                connection.client, connection.may_block = own, True
            yield connection
            if connection.may_block and not self.closed.is_set():
                self._spare.append(own)
        finally:
            # A traceback may keep the connection, and a store that lingers breaks the next group.
            connection.client = None

    def start(self, work: Callable[[Connection], T], dedicated: bool = False) -> Future[T]:
        """The result may raise StoreLost or NoThread."""

        def connected() -> T:
            with self.connect(dedicated) as store:
                return work(store)

        return Future(connected, deferred=True)

    def run(self, work: Callable[[Connection], T], seconds: float | None = None) -> T:
        seconds = timings.store_request if seconds is None else seconds
        future = self.start(work)
        if not future.has_thread:  # the other ranks must still be told
            with self.connect(dedicated=False) as store:
                return work(store)
        # A store that was silent a moment ago must not cost the whole wait at each step of exit.
        self._silent = not future.wait(
            min(seconds, timings.store_silent) if self._silent else seconds
        )
        if self._silent:
            raise StoreLost(f"it gave no answer in {name_seconds(seconds)}")
        return future.result()

    def is_alive(self, seconds: float) -> bool:
        """Asks on the program's own connection. A new one would retry, or reach a new server."""
        future = self._probing
        if future is None or future.wait(0):
            future = self._probing = Future(self._probe, deferred=True)
        if not future.has_thread:
            self._probe()
        return future.wait(seconds) and not self.ended and not self.closed.is_set()

    def drop_spares(self) -> None:
        """For a group whose rounds will not wait in the store."""
        self._spare.clear()

    def close(self) -> None:
        self.lost = self.lost or "the process group was destroyed"
        self.closed.set()
        self._store = self._shared = self._on_end = None
        self._spare.clear()

    def note_failure(self, error: RuntimeError) -> None:
        self.ended = True
        self.lost = self.lost or clip(str(error).partition("\n")[0], 200)
        on_end, self._on_end = self._on_end, None
        if on_end is not None:
            on_end()

    def _probe(self) -> None:
        try:
            if not self.ended and not self.closed.is_set():
                _torch.stores.ping(self._store)
        except RuntimeError as error:
            self.note_failure(error)

    def _shared_client(self) -> Any:
        if self.port is not None and self._shared is None and not self.lost:
            with self._connecting:
                if self._shared is None:
                    self.is_alive(timings.store_probe)
                    try:
                        self._shared = self._clone()
                    except RuntimeError as error:
                        self.note_failure(error)
        # A FileStore's clone would count as one more rank.
        client = self._store if self.port is None else self._shared
        if self.lost:
            del client
            raise StoreLost(self.lost)
        return client

    def _dedicated_client(self) -> Any:
        """None if the process may open no more files, say. The shared one tells of a lost store."""
        try:
            return self._spare.pop()
        except IndexError:
            with contextlib.suppress(RuntimeError):
                return self._clone()
        return None

    def _clone(self) -> Any:
        """None if the store is lost. torch would go on trying to reach a server that has ended."""
        future = Future(self._try_to_clone, deferred=True)
        if not future.has_thread:
            return self._try_to_clone()
        while not future.wait(timings.call_interval):
            if not self.is_alive(timings.call_interval) and (self.ended or self.closed.is_set()):
                return None
        return future.result()

    def _try_to_clone(self) -> Any:
        store = self._store
        return None if self.lost else store.clone()


class Connection:
    def __init__(self, owner: StoreClient) -> None:
        self.client: Any = None
        self.may_block = False  # a client that waits blocks other threads
        self._owner = owner

    def set(self, key: str, value: bytes) -> None:
        self._request("set", _PREFIX + key, value)

    def append(self, key: str, line: bytes) -> None:
        # A break on both sides keeps one damaged line from spoiling the next.
        self._request("append", _PREFIX + key, b"\n%b\n" % line)

    def add(self, key: str, amount: int) -> int:
        return int(self._request("add", _PREFIX + key, amount))

    def delete(self, key: str) -> None:
        self._request("delete_key", _PREFIX + key)

    def propose(self, key: str, value: bytes, instead_of: bytes = b"", wakes: bool = True) -> bytes:
        """Sets the key unless it has another value. Returns the value that stands."""
        standing = bytes(self._request("compare_set", _PREFIX + key, instead_of, value))
        if wakes and standing == value and not instead_of and self._owner.port is not None:
            self._request("append", _PREFIX + key, b"")  # without libuv, only this wakes a `wait`
        return standing

    def has(self, key: str) -> bool:
        return bool(self._request("check", [_PREFIX + key]))

    def peek(self, key: str) -> bytes:
        """The value, or nothing. One request, where `get` makes two and waits.

        It wakes whoever waits for the key, even for a missing one, so ask `has` first there.
        """
        value = self._request("compare_set", _PREFIX + key, _ABSENT, _ABSENT)
        return b"" if value == _ABSENT else bytes(value)

    def wait(
        self, key: str, longest_pause: float = 0.05, nudge: threading.Event | None = None
    ) -> bytes:
        """The value, once there is one. Setting `nudge` ends a pause between two looks."""
        while self.may_block:
            try:
                self.client.wait([_PREFIX + key], _LONG)
            except RuntimeError as error:
                if "wait timeout" not in str(error):
                    self._fail(error)
            if value := self.peek(key):
                return value
        # A FileStore polls anyway, and could not be told to stop.
        pause = 0.0002
        while not (value := self.peek(key) if self.has(key) else b""):
            (nudge or self._owner.closed).wait(pause)
            if self._owner.closed.is_set():
                raise StoreLost(self._owner.lost)
            pause = min(pause * 1.5, longest_pause)
        return value

    def _request(self, name: str, *arguments: object) -> Any:
        try:
            return getattr(self.client, name)(*arguments)
        except RuntimeError as error:
            self._fail(error)

    def _fail(self, error: RuntimeError) -> NoReturn:
        self._owner.note_failure(error)
        raise StoreLost(self._owner.lost) from None
