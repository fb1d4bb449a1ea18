"""Makes a rank's links. Both ends prove that they have read the group's token in the store.

The caller sends its rank, the link's purpose and a proof. The listener answers with a proof of its
own, and the caller says that it takes this connection, since it may try several addresses. Nothing
blocks, so a stranger holds up nobody, and it is never sent a byte.
"""

import contextlib
import errno
import heapq
import hmac
import selectors
import socket
import struct
from collections.abc import Callable, Generator, Iterable, Mapping
from typing import TypeAlias

from commcheck._base import Deadline, clock, timings
from commcheck._rounds.topology import Addresses, Topology, listening_end

Link: TypeAlias = tuple[int, int]  # its purpose, and the group rank at its other end
# Yields the event that it waits for. Returns the link that its connection has become, if any.
_Handshake: TypeAlias = Generator[int, None, Link | None]

_HELLO = struct.Struct("<BI32s")
_TAKEN = b"!"
_MOST_UNPROVEN = 64  # connections, which must not use up the program's descriptors


def listen(hosts: Iterable[str]) -> list[socket.socket]:
    """On a free port of each address that can be bound."""
    listeners = []
    for host in hosts:
        with contextlib.suppress(OSError):
            listeners.append(
                socket.create_server((host, 0), family=_family(host), backlog=socket.SOMAXCONN)
            )
    return listeners


class Wiring:
    def __init__(
        self,
        me: int,
        token: bytes,
        topology: Topology,
        table: Mapping[int, Addresses],
        listeners: list[socket.socket],
    ) -> None:
        """`table` has the addresses of the group's listeners."""
        ends = {
            (purpose, low + high - me): listening_end(low, high, table)
            for purpose, low, high in topology.links()
            if me in (low, high)
        }
        to_call = {link: table[end] for link, end in ends.items() if end != me}
        self.made: dict[Link, socket.socket] = {}
        self.failures: dict[Link, str] = {
            link: f"no answer at {_name(addresses)}" for link, addresses in to_call.items()
        }
        self._me, self._token = me, token
        self._expected = ends.keys() - to_call.keys()
        self._selector = selectors.PollSelector()
        self._unproven: dict[socket.socket, None] = {}  # the oldest first
        self._untried = {link: len(addresses) for link, addresses in to_call.items()}
        # When to try which address. The first has a head start.
        self._due = sorted(
            (clock.now() + index * timings.link_next_address, link, str(host), int(port))
            for link, addresses in to_call.items()
            for index, (host, port) in enumerate(addresses)
        )
        for listener in listeners:
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ)

    @property
    def missing(self) -> set[Link]:
        return {*self._expected, *self._untried} - self.made.keys()

    def pump(self, seconds: float) -> bool:
        """Works for that long. Returns whether each link stands, or cannot be made."""
        deadline = Deadline(seconds)
        while any(self._untried.get(link, 1) for link in self.missing):
            while self._due and self._due[0][0] <= clock.now():
                self._call(*heapq.heappop(self._due)[1:])
            for key, _ in self._selector.select(min(deadline.remaining, 0.02)):
                assert isinstance(key.fileobj, socket.socket)
                if key.data is None:
                    self._accept(key.fileobj)
                elif key.fileobj.fileno() >= 0:
                    self._resume(key.fileobj, key.data)
            if deadline.expired:
                return False
        return True

    def close(self) -> None:
        """Closes the listeners, and every connection that has not become a link."""
        for key in list(self._selector.get_map().values()):
            assert isinstance(key.fileobj, socket.socket)
            self._drop(key.fileobj)

    def _call(self, link: Link, host: str, port: int) -> None:
        if link not in self.made:
            try:
                connection = socket.socket(_family(host))
            except OSError as error:
                return self._fail(link, host, port, error)
            self._begin(connection, lambda: self._greet(connection, link, host, port))

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._drop(next(iter(self._unproven), listener))
            return
        if len(self._unproven) >= _MOST_UNPROVEN:
            self._drop(next(iter(self._unproven)))
        self._unproven[connection] = None
        self._begin(connection, lambda: self._admit(connection))

    def _greet(self, connection: socket.socket, link: Link, host: str, port: int) -> _Handshake:
        purpose, peer = link
        try:
            connection.connect_ex((host, port))
            yield selectors.EVENT_WRITE
            proof = self._proof("call", purpose, self._me, peer)
            connection.sendall(_HELLO.pack(purpose, self._me, proof), socket.MSG_NOSIGNAL)
            answer = yield from _read(connection, len(proof))
            if link in self.made:
                return None
            if hmac.compare_digest(answer, self._proof("answer", purpose, self._me, peer)):
                connection.sendall(_TAKEN, socket.MSG_NOSIGNAL)
                return link
            raise OSError("something else answers there")
        except ConnectionResetError:  # the listener may have had too many strangers
            heapq.heappush(self._due, (clock.now() + timings.link_next_address, link, host, port))
        except OSError as error:
            self._fail(link, host, port, error)
        return None

    def _admit(self, connection: socket.socket) -> _Handshake:
        with contextlib.suppress(OSError):
            purpose, peer, proof = _HELLO.unpack((yield from _read(connection, _HELLO.size)))
            link = purpose, peer
            if hmac.compare_digest(proof, self._proof("call", purpose, peer, self._me)):
                del self._unproven[connection]
                answer = self._proof("answer", purpose, peer, self._me)
                connection.sendall(answer, socket.MSG_NOSIGNAL)
                if (yield from _read(connection, 1)) == _TAKEN and link in self.missing:
                    return link
        return None

    def _proof(self, word: str, purpose: int, caller: int, listener: int) -> bytes:
        return hmac.digest(self._token, f"{word} {purpose} {caller} {listener}".encode(), "sha256")

    def _begin(self, connection: socket.socket, handshake: Callable[[], _Handshake]) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _avoid_pacing(connection)
        steps = handshake()
        self._selector.register(connection, selectors.EVENT_READ, steps)
        self._resume(connection, steps)

    def _resume(self, connection: socket.socket, steps: _Handshake) -> None:
        try:
            self._selector.modify(connection, next(steps), steps)
        except StopIteration as end:
            if end.value is None:
                return self._drop(connection)
            self._selector.unregister(connection)
            self.made[end.value] = connection

    def _drop(self, connection: socket.socket) -> None:
        self._unproven.pop(connection, None)
        self._selector.unregister(connection)
        connection.close()

    def _fail(self, link: Link, host: str, port: int, error: OSError) -> None:
        self._untried[link] -= 1
        self.failures[link] = f"{error.strerror or error} at {_name([(host, port)])}"


def _avoid_pacing(connection: socket.socket) -> None:
    """BBR spreads a burst over time, which doubled that of a transfer. Other choices stand."""
    option = socket.IPPROTO_TCP, socket.TCP_CONGESTION
    with contextlib.suppress(OSError):
        if connection.getsockopt(*option, 16).startswith(b"bbr"):
            connection.setsockopt(*option, b"reno")  # the one that any user may choose
            connection.setsockopt(*option, b"cubic")


def _read(connection: socket.socket, size: int) -> Generator[int, None, bytes]:
    data = b""
    while len(data) < size:
        try:
            if not (piece := connection.recv(size - len(data))):
                raise ConnectionResetError
            data += piece
        except BlockingIOError:
            yield selectors.EVENT_READ
    return data


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _name(addresses: Addresses) -> str:
    return " or ".join(f"{host} port {port}" for host, port in addresses)
