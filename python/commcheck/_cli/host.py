"""What the commands call this host, and how they tell hosts apart."""

import os
import socket
from collections.abc import Sequence

import psutil

from commcheck._base import boot_id, clip, host_id


def host_name() -> str:
    return clip(host_id() or socket.gethostname(), 100)


def network_id() -> str:
    """Equal where a loopback address leads to the same place.

    Host names can repeat or differ within one network stack, and clones of a running machine share
    its boot id.
    """
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    addresses = (entry.address for entry in entries if entry.family == socket.AF_INET)
    address = next((address for address in addresses if not address.startswith("127.")), "")
    return f"{boot_id()}/{os.stat('/proc/self/ns/net').st_ino}/{address}"


def tell_apart(hosts: Sequence[tuple[str, str]]) -> list[str]:
    """A label for each name and identity. Hosts that share a name become `node#1`, `node#2`."""
    numbers: dict[str, dict[str, int]] = {}
    for name, identity in hosts:
        namesakes = numbers.setdefault(name, {})
        namesakes.setdefault(identity, len(namesakes) + 1)
    return [
        f"{name}#{numbers[name][identity]}" if len(numbers[name]) > 1 else name
        for name, identity in hosts
    ]
