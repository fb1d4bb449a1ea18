"""Where the job's other ranks can reach this one, and a TCPStore that it hosts there."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Collection
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

from commcheck._store.client import StoreClient
from commcheck._torch import stores

Address: TypeAlias = tuple[str, int]

_SIOCGIFADDR = 0x8915
_TIMEOUT = timedelta(seconds=30)


def serve(job_client: StoreClient) -> tuple[Any, Address]:
    host = next(iter(own_addresses(job_client)), None)
    if host is None:
        raise OSError("this host has no address that leads to the others")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = stores.serve_from(
        listener, host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False
    )
    return store, (host, port)


def connect(address: Address) -> Any:
    from torch.distributed import TCPStore

    return TCPStore(*address, timeout=_TIMEOUT)


def own_addresses(job_client: StoreClient) -> list[str]:
    """One for each of Gloo's interfaces, or else the one from which this host reaches the store."""
    names = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    if found := [address for name in names if name and (address := _address_of(name))]:
        return found
    # With a store in a file, Gloo too goes by the host's name.
    name, port = job_client.host or socket.gethostname(), job_client.port or 1
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, server in socket.getaddrinfo(name, port, type=socket.SOCK_DGRAM):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(server)  # sends nothing
                return [probe.getsockname()[0]]
    return []


def is_gloos_network(addresses: Collection[str]) -> bool:
    """Whether `own_addresses` are as good as Gloo's, which by default goes by the host's name."""
    if os.environ.get("GLOO_DEVICE_TRANSPORT", "TCP") != "TCP":
        return False
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return True
    if all(ipaddress.ip_address(each).is_loopback for each in addresses):
        return True
    with contextlib.suppress(OSError, UnicodeError):
        return socket.getaddrinfo(socket.gethostname(), None)[0][4][0] in addresses
    return False


def _address_of(interface: str) -> str | None:
    """Its IPv4 address, or else an IPv6 one that means something beyond the link."""
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", interface.encode()))
        return socket.inet_ntoa(reply[20:24])
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            digits, *_, name = line.split()
            address = ipaddress.IPv6Address(int(digits, 16))
            if name == interface and not address.is_link_local:
                return str(address)
    return None
