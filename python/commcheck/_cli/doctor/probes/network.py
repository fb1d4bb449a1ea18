"""This host's interfaces, and the address of its name."""

import socket
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

from . import resolve


def run(emit: Callable[..., None]) -> None:
    states = psutil.net_if_stats()
    addresses = [
        {
            "interface": name,
            "address": entry.address,
            "prefix": int(ip_address(entry.netmask)).bit_count() if entry.netmask else None,
            "up": name in states and states[name].isup,
            "arp_tuned": _arp_tuned(name),
        }
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    host = socket.gethostname()
    emit(interfaces=sorted(states), addresses=addresses, step=f"looking up the host name {host}")
    found: dict[str, Any] = {}
    resolve.run(found.update, host)
    emit(host_address=found.get("own_address"), host_resolves_to=found.get("addresses", []))


def _arp_tuned(interface: str) -> bool:
    """Whether the interface answers ARP for its own addresses only."""
    root = Path("/proc/sys/net/ipv4/conf")
    files = [
        root / name / key for name in ("all", interface) for key in ("arp_ignore", "arp_filter")
    ]
    return any(file.exists() and file.read_text().strip() != "0" for file in files)
