"""The job's c10d store. Any request can block for ever, so requests are made in a `Job`."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from commcheck import _torch
from commcheck._agreement.workers import Job
from commcheck._wording import clip, name_seconds

T = TypeVar("T")

# How long a request may take once a call is failing anyway.
GRACE = 1.5
_PREFIX = "commcheck/"
_ABSENT = b"?"
# torch warns at each time-out, and counts milliseconds in 31 bits.
_LONG = timedelta(days=20)


class StoreLost(Exception):
    """The store is gone or silent."""


class Link:
    """Connections to the store. Holding this keeps alive a server that this process hosts."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._spare: list[Any] = []
        self._silent = False
        self.port = _torch.tcp_port(store)
        self.lost = ""
        self.closed = threading.Event()

    @contextlib.contextmanager
    def connect(self) -> Iterator[Connection]:
        """Requests on one connection reach the store in order."""
        connection = Connection(self)
        try:
            connection.client = self._client()
            yield connection
            if self.port is not None and not self.closed.is_set():
                self._spare.append(connection.client)
        except RuntimeError as error:
            self._note(error)
            raise StoreLost(self.lost) from None
        finally:
            # A traceback may keep the connection, and a store that lingers breaks the next group.
            connection.client = None

    def start(self, work: Callable[[Connection], T]) -> Job[T]:
        def connected() -> T:
            with self.connect() as store:
                return work(store)

        return Job(connected)

    def run(self, work: Callable[[Connection], T], seconds: float = GRACE) -> T:
        job = self.start(work)
        # A store that was silent a moment ago must not cost the whole wait at each step of exit.
        self._silent = not job.wait(min(seconds, 0.2) if self._silent else seconds)
        if self._silent:
            raise StoreLost(f"it gave no answer in {name_seconds(seconds)}")
        return job.result()

    def probe(self) -> None:
        """Sets `lost` if the server is gone. A new connection would keep trying instead."""
        try:
            if not self.lost:
                self._store.check([_PREFIX])
        except RuntimeError as error:
            self._note(error)

    def close(self) -> None:
        self.lost = self.lost or "the process group was destroyed"
        self.closed.set()
        self._store = None
        self._spare.clear()

    def _note(self, error: RuntimeError) -> None:
        self.lost = self.lost or clip(str(error).partition("\n")[0], 200)

    def _client(self) -> Any:
        store = self._store
        if self.lost:
            raise StoreLost(self.lost)
        if self.port is None:
            return store  # a FileStore's clone would count as one more rank
        try:
            return self._spare.pop()
        except IndexError:
            return store.clone()  # a client that waits blocks other threads


class Connection:
    def __init__(self, link: Link) -> None:
        self.client: Any = None
        self._link = link

    def set(self, key: str, value: bytes) -> None:
        self.client.set(_PREFIX + key, value)

    def append(self, key: str, line: bytes) -> None:
        # A break on both sides keeps one damaged line from spoiling the next.
        self.client.append(_PREFIX + key, b"\n%b\n" % line)

    def add(self, key: str, amount: int) -> int:
        return int(self.client.add(_PREFIX + key, amount))

    def delete(self, key: str) -> None:
        self.client.delete_key(_PREFIX + key)

    def propose(self, key: str, value: bytes, instead_of: bytes = b"") -> bytes:
        """Sets the key unless it has another value. Returns the value that stands."""
        return bytes(self.client.compare_set(_PREFIX + key, instead_of, value))

    def has(self, key: str) -> bool:
        return bool(self.client.check([_PREFIX + key]))

    def peek(self, key: str) -> bytes:
        """The value, or nothing. One request, where `get` makes two and waits.

        It wakes whoever waits for the key, even for a missing one, so ask `has` first there.
        """
        value = self.client.compare_set(_PREFIX + key, _ABSENT, _ABSENT)
        return b"" if value == _ABSENT else bytes(value)

    def wait(
        self, key: str, longest_pause: float = 0.05, nudge: threading.Event | None = None
    ) -> bytes:
        """The value, once there is one. Setting `nudge` ends a pause between two looks."""
        if self._link.port is not None:
            from torch.distributed import DistStoreError

            while True:
                try:
                    self.client.wait([_PREFIX + key], _LONG)
                    if value := self.peek(key):
                        return value
                except DistStoreError as error:
                    if "timeout" not in str(error):
                        raise
        # The other stores poll anyway, and could not be told to stop.
        pause = 0.0002
        while not (value := self.peek(key)):
            (nudge or self._link.closed).wait(pause)
            if self._link.closed.is_set():
                raise StoreLost(self._link.lost)
            pause = min(pause * 1.5, longest_pause)
        return value
