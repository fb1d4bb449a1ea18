"""`check` and `compare_set` for the stores that have no server.

Before torch 2.3 Python has no `check`, and before 2.4 `compare_set` builds its result without the
GIL, which corrupts the heap if another thread runs. The other requests are torch's own.
"""

import contextlib
import fcntl
import struct
import threading
from collections.abc import Iterator
from typing import Any, BinaryIO

_LENGTH = struct.Struct("=I")

_hash_store_lock = threading.RLock()


class FileStoreClient:
    """The file is a log of keys and values. A key begins with "/", or with "-/" to delete it."""

    def __init__(self, store: Any) -> None:
        self._store = store
        self._values: dict[bytes, bytes] = {}
        self._read = 0  # bytes of the file
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def check(self, keys: list[str]) -> bool:
        with self._up_to_date("rb", fcntl.LOCK_SH):
            return all(f"/{key}".encode() in self._values for key in keys)

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        name = f"/{key}".encode()
        with self._up_to_date("r+b", fcntl.LOCK_EX) as file:
            if self._values.get(name, b"") != expected:
                return self._values.get(name, expected)
            file.write(b"".join(_LENGTH.pack(len(each)) + each for each in (name, value)))
            return value

    @contextlib.contextmanager
    def _up_to_date(self, mode: str, lock: int) -> Iterator[BinaryIO]:
        file: Any
        with self._lock, open(self._store.path, mode) as file:
            fcntl.flock(file, lock)
            try:
                file.seek(self._read)
                while key := _read_sized(file):
                    value = _read_sized(file)
                    if key.startswith(b"-"):
                        self._values.pop(key[1:], None)
                    else:
                        self._values[key] = value
                    self._read = file.tell()
                yield file
                file.flush()
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor


def _read_sized(file: BinaryIO) -> bytes:
    """Nothing at the end of the file."""
    if not (header := file.read(_LENGTH.size)):
        return b""
    if len(header) == _LENGTH.size:
        (size,) = _LENGTH.unpack(header)
        if len(data := file.read(size)) == size:
            return data
    raise OSError("the store's file ends within a record")


class HashStoreClient:
    """Its ranks are threads of this process. An empty value counts as none."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def __getattr__(self, name: str) -> Any:
        def request(*arguments: Any) -> Any:
            with _hash_store_lock:
                return getattr(self._store, name)(*arguments)

        return request

    def check(self, keys: list[str]) -> bool:
        return all(map(self._value, keys))

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        with _hash_store_lock:
            if (current := self._value(key)) != expected:
                return current or expected
            self._store.set(key, value)
            return value

    def _value(self, key: str) -> bytes:
        with _hash_store_lock:
            self._store.append(key, b"")  # or `get` would wait
            if not (value := bytes(self._store.get(key))):
                self._store.delete_key(key)
            return value
