"""A TCPStore that a rank hosts for one group, where the job's other ranks can reach it."""

import fcntl
import os
import socket
import struct
from datetime import timedelta
from typing import Any, TypeAlias

from commcheck._store.client import StoreClient

Address: TypeAlias = tuple[str, int]

_SIOCGIFADDR = 0x8915
_TIMEOUT = timedelta(seconds=30)


def serve(job_client: StoreClient) -> tuple[Any, Address]:
    from torch.distributed import TCPStore

    family, host = _own_address(job_client)
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = TCPStore(
        host,
        port,
        is_master=True,
        timeout=_TIMEOUT,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )
    return store, (host, port)


def connect(address: Address) -> Any:
    from torch.distributed import TCPStore

    return TCPStore(*address, timeout=_TIMEOUT)


def _own_address(job_client: StoreClient) -> tuple[socket.AddressFamily, str]:
    """That of Gloo's interface, or else the one from which this host reaches the job's store."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
                return socket.AF_INET, socket.inet_ntoa(reply[20:24])
            except OSError:  # it has no IPv4 address
                pass
    family, *_, server = socket.getaddrinfo(job_client.host, job_client.port)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(server)  # sends nothing
        return family, probe.getsockname()[0]
