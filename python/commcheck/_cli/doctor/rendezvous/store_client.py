"""The few requests of c10d's TCPStore protocol that doctor and status need.

With a client of its own, doctor can tell what answers at a port, and a rank whose torch does not
import can still report to the others.
"""

import os
import socket
import struct

# c10d::detail::QueryType and validationMagicNumber, in TCPStoreBackend.hpp.
_VALIDATE, _SET, _GET, _CHECK, _APPEND, _PING = (bytes([code]) for code in (0, 1, 3, 5, 9, 13))
_COMPARE_SET, _DELETE = bytes([2]), bytes([8])
_MAGIC = struct.pack("=I", 0x3C85F7CE)
_READY = b"\0"
_LENGTH = struct.Struct("=Q")
_LARGEST_VALUE = 8 << 20


class WrongReplyError(OSError):
    """The peer speaks some other protocol."""


class RawStoreClient:
    def __init__(self, connection: socket.socket) -> None:
        """Opens as torch's client does."""
        self._connection = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        nonce = os.urandom(4)
        connection.sendall(_VALIDATE + _MAGIC + _PING + nonce)
        reply = self._receive(1)
        if reply != nonce[:1] or self._receive(3) != nonce[1:]:
            raise WrongReplyError("the reply to a c10d ping is not its echo")

    def set(self, key: str, value: bytes) -> None:
        self._connection.sendall(_SET + _key(key) + _sized(value))

    def append(self, key: str, value: bytes) -> None:
        self._connection.sendall(_APPEND + _key(key) + _sized(value))

    def get(self, key: str) -> bytes | None:
        """The value, or None at once if there is none."""
        self._connection.sendall(_CHECK + _LENGTH.pack(1) + _key(key))
        if self._receive(1) != _READY:
            return None
        self._connection.sendall(_GET + _key(key))
        return self._receive_value()

    def compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        self._connection.sendall(_COMPARE_SET + _key(key) + _sized(expected) + _sized(value))
        return self._receive_value()

    def delete_key(self, key: str) -> None:
        self._connection.sendall(_DELETE + _key(key))
        self._receive(_LENGTH.size)

    def _receive_value(self) -> bytes:
        (size,) = _LENGTH.unpack(self._receive(_LENGTH.size))
        if size > _LARGEST_VALUE:
            raise WrongReplyError(f"a value of {size} bytes is more than a store holds")
        return self._receive(size)

    def _receive(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            if not (chunk := self._connection.recv(size - len(data))):
                raise ConnectionResetError("the other side closed the connection")
            data += chunk
        return bytes(data)


def _key(key: str) -> bytes:
    return _sized(f"/{key}".encode())  # torch's client puts a slash before every key


def _sized(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data
