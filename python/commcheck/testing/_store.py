"""The store of one run: a TCP store on a port that the kernel chose, or a file."""

import contextlib
import importlib
import signal
import socket
from pathlib import Path
from typing import Any

import torch.distributed as dist

from commcheck._torch.stores import serve_from
from commcheck.testing import _linux
from commcheck.testing._job import RunRequest


class Rendezvous:
    """Made in the supervisor, before it forks the ranks."""

    def __init__(self, job: RunRequest, directory: Path) -> None:
        self._listener: socket.socket | None = None
        self.environment = {"TORCHELASTIC_USE_AGENT_STORE": str(job.store == "agent")}
        if job.store == "file":
            self.environment["COMMCHECK_TEST_INIT_METHOD"] = f"file://{directory}/store"
            return
        if job.store_place:
            _linux.enter_namespaces(job.store_place.pid, "net", "uts")
        host = job.store_place.address if job.store_place else "127.0.0.1"
        # Left to itself, torch listens on every interface.
        self._listener = _listen(host, 0)
        self._address = host, port = self._listener.getsockname()
        self.environment |= {
            "MASTER_ADDR": host,
            "MASTER_PORT": str(port),
            "COMMCHECK_TEST_INIT_METHOD": f"tcp://{host}:{port}",
        }
        if job.store == "agent":
            pid = _linux.fork(lambda: self._serve(job))
            self.environment["COMMCHECK_TEST_STORE_PID"] = str(pid)
            self.environment["TORCHELASTIC_RESTART_COUNT"] = "0"
            self.close()

    def _serve(self, job: RunRequest) -> None:
        assert self._listener
        if job.store_place:
            _linux.enter_namespaces(job.store_place.pid, "mnt")
        _store = serve_on(self._listener)
        while True:
            signal.pause()

    def join(self, rank: int) -> None:
        """In a rank: have torch's own rendezvous serve from our socket, if rank 0 is the host."""
        if rank != 0 or self._listener is None:
            self.close()
            return

        def tcp_store(*args: Any, **kwargs: Any) -> Any:
            if (args[:2] or (kwargs.get("host_name"), kwargs.get("port"))) == self._address:
                # The port is taken while an earlier group's store lives; torch then shares that.
                with contextlib.suppress(OSError):
                    listener, self._listener = self._listener or _listen(*self._address), None
                    return serve_from(listener, *args, **kwargs)
            return dist.TCPStore(*args, **kwargs)

        vars(importlib.import_module("torch.distributed.rendezvous"))["TCPStore"] = tcp_store

    def close(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None


def serve_on(listener: socket.socket | None = None) -> dist.TCPStore:
    """A store's server that listens only there, or else on a free port of the loopback."""
    listener = listener or _listen("127.0.0.1", 0)
    host, port = listener.getsockname()
    store: dist.TCPStore = serve_from(listener, host, port, is_master=True, wait_for_workers=False)
    return store


def _listen(host: str, port: int) -> socket.socket:
    return socket.create_server((host, port), backlog=socket.SOMAXCONN)
