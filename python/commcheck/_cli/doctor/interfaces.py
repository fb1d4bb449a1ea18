"""Which addresses Gloo and NCCL would choose on a host."""

from ipaddress import ip_address, ip_network

from commcheck._cli.doctor.facts import Facts, Section

GLOO_VARIABLE = "GLOO_SOCKET_IFNAME"
NCCL_VARIABLE = "NCCL_SOCKET_IFNAME"
COMM_ID = "NCCL_COMM_ID"
OWN_LINKS = "commcheck"  # in place of a backend's name
_NCCL_DEFAULTS = ("ib", "^docker,lo,virbr", "docker", "lo", "virbr")
_NCCL_FAMILIES = {"AF_INET": 4, "AF_INET6": 6}


def setting(facts: Facts, name: str) -> str:
    """Both libraries ignore a value of one character."""
    value = facts["settings"].get(name, "")
    return value if len(value) > 1 else ""


def usable(facts: Facts) -> list[Section]:
    """The addresses of the interfaces that are up, in the system's order."""
    return [entry for entry in facts["network"]["addresses"] if entry["up"]]


def gloo_names(facts: Facts) -> list[str]:
    return [name for name in setting(facts, GLOO_VARIABLE).split(",") if name]


def gloo_addresses(facts: Facts) -> list[str]:
    """One address for each exact name in the variable; without it, the host name's."""
    if not (names := gloo_names(facts)):
        return [facts["network"].get("host_address") or "127.0.0.1"]
    first = {entry["interface"]: entry["address"] for entry in reversed(usable(facts))}
    return [first[name] for name in names if name in first]


def nccl_addresses(facts: Facts) -> list[str]:
    """The address on which NCCL's ranks find each other, or none."""
    if COMM_ID not in facts["settings"]:
        return nccl_addresses_by_name(facts)
    # Then only the subnet counts, whatever NCCL_SOCKET_IFNAME says.
    remote = comm_id_address(facts)
    for entry in facts["network"]["addresses"] if remote else ():
        own = entry["address"].partition("%")[0]
        subnet = ip_network(f"{own}/{entry['prefix']}" if entry["prefix"] else own, strict=False)
        if ip_address(remote) in subnet:
            return [entry["address"]]
    return []


def comm_id_host(value: str) -> str:
    """The host in `host:port` or `[ipv6]:port`."""
    return value[1:].partition("]")[0] if value.startswith("[") else value.partition(":")[0]


def comm_id_address(facts: Facts) -> str:
    """Empty if it names no host that resolves."""
    host = comm_id_host(facts["settings"][COMM_ID])
    try:
        return str(ip_address(host))
    except ValueError:
        return next(iter(facts.get("resolve", {}).get("addresses", [])), "")


def nccl_addresses_by_name(facts: Facts) -> list[str]:
    family = _NCCL_FAMILIES.get(facts["settings"].get("NCCL_SOCKET_FAMILY", ""))
    candidates = [
        entry
        for entry in usable(facts)
        if entry["address"] != "::1" and family in (None, ip_address(entry["address"]).version)
    ]
    chosen = setting(facts, NCCL_VARIABLE)
    for pattern in [chosen] if chosen else _NCCL_DEFAULTS:
        for entry in candidates:
            if nccl_matches(pattern, entry["interface"]):
                return [entry["address"]]
    return []


def nccl_matches(pattern: str, interface: str) -> bool:
    """A list of prefixes. A leading `^` negates the list, and a leading `=` makes it exact."""
    negated = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    exact = pattern.startswith("=")
    items = (item.partition(":")[0] for item in pattern.removeprefix("=").split(","))
    names = [name for name in items if name]
    listed = any(interface == name if exact else interface.startswith(name) for name in names)
    return (listed or not names) != negated


def backend_addresses(facts: Facts, backend: str) -> list[str]:
    if "host_address" not in facts.get("network", {}):
        return []
    return nccl_addresses(facts) if backend == "nccl" else gloo_addresses(facts)


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback
