"""The requests of c10d's TCPStore protocol that commcheck needs, in every release's dialect.

With a client of its own, doctor can tell what answers at a port, status needs no torch, and a rank
can have a second connection where torch offers none.
"""

import os
import socket
import struct
import threading
from collections.abc import Iterable

# c10d::detail::QueryType and validationMagicNumber, in TCPStoreBackend.hpp. Where a server has no
# VALIDATE, as in torch 2.1, the other numbers are one lower.
_SET, _COMPARE_SET, _GET, _ADD, _CHECK, _WAIT, _DELETE, _APPEND = 1, 2, 3, 4, 5, 6, 8, 9
_VALIDATE = struct.pack("=BI", 0, 0x3C85F7CE)
_READY = b"\0"
_LENGTH, _NUMBER = struct.Struct("=Q"), struct.Struct("=q")
_LARGEST_VALUE = 8 << 20
# A server without VALIDATE takes the greeting for the length of a key. With this key that is more
# than an address space, so it hangs up at once and allocates nothing.
_PING_KEY = "commcheck/ping".ljust(1023, "?")


class WrongReplyError(OSError):
    """The peer speaks some other protocol."""


class RawStoreClient:
    """Requests raise OSError. They may come from several threads."""

    def __init__(self, connection: socket.socket, validates: bool = True) -> None:
        """Takes the connection over. `validates` is a guess: a wrong one costs a new connection."""
        self._connection = connection
        self._lock = threading.Lock()
        peer, seconds = connection.getpeername(), connection.gettimeout()
        try:
            self._ping(validates)
        except ConnectionError:
            connection.close()
            self._connection = socket.socket(connection.family)
            self._connection.settimeout(seconds)
            self._connection.connect(peer)
            self._ping(not validates)

    def __del__(self) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def set_timeout(self, seconds: float | None) -> None:
        self._connection.settimeout(seconds)

    def set(self, key: str, value: bytes) -> None:
        self._request(_SET, _key(key) + _sized(value), 0)

    def append(self, key: str, value: bytes) -> None:
        self._request(_APPEND, _key(key) + _sized(value), 0)

    def add(self, key: str, amount: int) -> int:
        return int(_NUMBER.unpack(self._request(_ADD, _key(key) + _NUMBER.pack(amount), 8))[0])

    def check(self, keys: list[str]) -> bool:
        return self._request(_CHECK, _keys(keys), 1) == _READY

    def wait(self, keys: list[str]) -> None:
        self._request(_WAIT, _keys(keys), 1)

    def get(self, key: str) -> bytes | None:
        """The value, or None at once if there is none."""
        return self._request(_GET, _key(key), None) if self.check([key]) else None

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return self._request(_COMPARE_SET, _key(key) + _sized(expected) + _sized(value), None)

    def delete_key(self, key: str) -> None:
        self._request(_DELETE, _key(key), 8)

    def _ping(self, validates: bool) -> None:
        """Few releases have PING, but all echo what `compare_set` expects of a missing key."""
        self._connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._shift = int(not validates)
        nonce = _sized(os.urandom(4))
        request = bytes([_COMPARE_SET - self._shift]) + _key(_PING_KEY) + nonce + nonce
        self._connection.sendall(_VALIDATE * validates + request, socket.MSG_NOSIGNAL)
        if self._receive(1) != nonce[:1] or self._receive(len(nonce) - 1) != nonce[1:]:
            raise WrongReplyError("the reply to a c10d ping is not its echo")

    def _request(self, kind: int, arguments: bytes, size: int | None) -> bytes:
        """`size` is that of the reply, or None if the reply begins with it."""
        with self._lock:
            try:
                request = bytes([kind - self._shift]) + arguments
                self._connection.sendall(request, socket.MSG_NOSIGNAL)
                if size is None:
                    (size,) = _LENGTH.unpack(self._receive(_LENGTH.size))
                if size > _LARGEST_VALUE:
                    raise WrongReplyError(f"a value of {size} bytes is more than a store holds")
                return self._receive(size)
            except KeyboardInterrupt:
                self.close()  # or the next request would get this one's reply
                raise

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self._connection.recv(size - len(data))):
                raise ConnectionResetError("the other side closed the connection")
            data += chunk
        return bytes(data)


def _keys(keys: Iterable[str]) -> bytes:
    encoded = [_key(key) for key in keys]
    return _LENGTH.pack(len(encoded)) + b"".join(encoded)


def _key(key: str) -> bytes:
    return _sized(f"/{key}".encode())  # torch's client puts a slash before every key


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data
