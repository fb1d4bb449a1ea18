"""The guards' messages on the tree of links. Each rank passes on what is for another.

Any trouble closes all of a rank's links, which its neighbours notice and do likewise.
"""

import contextlib
import select
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from commcheck._base import timings
from commcheck._protocol import seal, unseal
from commcheck._rounds import Topology

_KEY = "guard"
_PROBE_SECONDS = 5
_MOST_UNSENT = 16 << 20  # bytes for a neighbour that does not read


class Relay:
    def __init__(self, rank: int, topology: Topology, peers: dict[int, socket.socket]) -> None:
        self.is_open = True
        self._rank, self._topology, self._peers = rank, topology, peers
        self._unsent = {peer: bytearray() for peer in peers}
        self._lock = threading.Lock()
        patience = int(timings.link_patience * 1000)
        for link in peers.values():  # or both ends of a cut link would never turn to the store
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)

    def send(self, rank: int, message: dict[str, Any]) -> bool:
        """Never waits. Returns False if the message must go some other way."""
        return self._pass_on(rank, seal([rank, message], _KEY))

    def flush(self) -> None:
        """Sends what found no room earlier."""
        with self._lock:
            for peer, unsent in self._unsent.items():
                if unsent and self.is_open:
                    self._write(peer)

    def messages(self, on_close: Callable[[], None]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Those for this rank, and those that cannot be passed on. Reads each link to its end."""
        links = {link.fileno(): (link, bytearray()) for link in self._peers.values()}
        poller = select.poll()
        for descriptor in links:
            poller.register(descriptor, select.POLLIN)
        while links:
            for descriptor, _ in poller.poll():
                link, unread = links[descriptor]
                data = b""
                with contextlib.suppress(OSError):
                    data = link.recv(1 << 16)
                *lines, unread[:] = (unread + data).split(b"\n")
                for line in map(bytes, lines):
                    match unseal(line, _KEY):  # a damaged hint only costs an investigation
                        case [int(rank), dict(message)]:
                            if rank == self._rank or not self._pass_on(rank, line):
                                yield rank, message
                if not data:
                    self.close()
                    on_close()
                    poller.unregister(descriptor)
                    del links[descriptor]
        with self._lock:
            for link in self._peers.values():
                link.close()

    def close(self, how: int = socket.SHUT_WR) -> None:
        with self._lock:
            self._shut(how)

    def _pass_on(self, rank: int, line: bytes) -> bool:
        peer = self._topology.toward(self._rank, rank)
        with self._lock:
            if self.is_open:
                self._unsent[peer] += line + b"\n"
                self._write(peer)
            return self.is_open

    def _write(self, peer: int) -> None:
        unsent = self._unsent[peer]
        try:
            del unsent[: self._peers[peer].send(unsent, socket.MSG_NOSIGNAL)]
        except OSError as error:
            if not isinstance(error, BlockingIOError) or len(unsent) > _MOST_UNSENT:
                self._shut()

    def _shut(self, how: int = socket.SHUT_WR) -> None:
        self.is_open = False
        for link in self._peers.values():
            with contextlib.suppress(OSError):
                link.shutdown(how)
