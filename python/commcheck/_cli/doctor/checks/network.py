"""Why a job that works on one host hangs on two."""

from collections.abc import Iterator
from ipaddress import ip_address, ip_network

from commcheck._cli.doctor import interfaces
from commcheck._cli.doctor.facts import Facts, JobFacts, group_by
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding, name_members, some
from commcheck._cli.doctor.interfaces import COMM_ID, GLOO_VARIABLE, NCCL_VARIABLE, OWN_LINKS

FIND_THE_BAD_LINK = "Run commcheck-bench --pairs to find the host or link that corrupts data."
_VARIABLES = {"gloo": GLOO_VARIABLE, "nccl": NCCL_VARIABLE}


def gloo_interface(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if "addresses" not in facts.get("network", {}):
        return
    usable = {entry["interface"] for entry in interfaces.usable(facts)}
    for name in interfaces.gloo_names(facts):
        if name not in usable:
            exists = name in facts["network"]["interfaces"]
            yield DoctorFinding(
                "network.gloo-ifname",
                FAILURE,
                f"{GLOO_VARIABLE} names {name!r}, which "
                + ("is down or has no address" if exists else "is not an interface"),
                "List exact interface names, with commas and no spaces. Gloo does not know NCCL's "
                "prefixes, ^ and =.",
                (f"{GLOO_VARIABLE}={facts['settings'][GLOO_VARIABLE]}", _usable(facts)),
            )


def nccl_interface(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    pattern = interfaces.setting(facts, NCCL_VARIABLE)
    if "addresses" not in facts.get("network", {}):
        return
    if pattern and not interfaces.nccl_addresses_by_name(facts):
        family = facts["settings"].get("NCCL_SOCKET_FAMILY")
        yield DoctorFinding(
            "network.nccl-ifname",
            FAILURE,
            f"{NCCL_VARIABLE}={pattern} matches no interface that is up and has an address",
            "List name prefixes, with commas and no spaces. A leading = means exact names, and a "
            "leading ^ excludes the whole list.",
            (_usable(facts), *([f"NCCL_SOCKET_FAMILY={family}"] if family else [])),
        )


def nccl_comm_id(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    value = facts["settings"].get(COMM_ID)
    if value is None or "addresses" not in facts.get("network", {}):
        return
    if "resolve" in facts.get("faults", {}) or interfaces.nccl_addresses(facts):
        return
    remote = interfaces.comm_id_address(facts)
    cause = f"no interface is on the subnet of {remote}" if remote else "it names no known host"
    yield DoctorFinding(
        "network.nccl-comm-id",
        FAILURE if job.backend == "nccl" else WARNING,
        f"NCCL cannot start with {COMM_ID}={value}: {cause}",
        f"Unset {COMM_ID}, which torch does not need, or give it rank 0's address and a port on "
        "a subnet that every host is on.",
        (_usable(facts),),
    )


def loopback(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    for backend in dict.fromkeys(["gloo", job.backend]):
        local = list(filter(interfaces.is_loopback, interfaces.backend_addresses(facts, backend)))
        if not local or not (job.multi_host or job.alone):
            continue
        variable, resolved = _VARIABLES[backend], facts["network"]["host_resolves_to"]
        fix = f"Set {variable} to the interface that leads to the other hosts."
        if backend == "nccl" and COMM_ID in facts["settings"]:
            cause = f"{COMM_ID}={facts['settings'][COMM_ID]} selects loopback"
            fix = f"Unset {COMM_ID}, or give it an address that the other hosts reach."
        elif chosen := interfaces.setting(facts, variable):
            cause = f"{variable}={chosen} selects loopback"
        elif backend == "nccl":
            cause = "loopback is the only usable interface"
        else:
            fix += " Or map the host name to that interface's address in /etc/hosts."
            cause = f"the host name resolves to loopback ({local[0]})"
            if local[0] not in resolved:
                cause = "the host name resolves to no address of this host, which leaves loopback"
        yield DoctorFinding(
            "network.loopback",
            NOTE if job.alone else FAILURE if backend == job.backend else WARNING,
            f"{cause}, so {backend} works on one host but not across hosts",
            fix,
            (_usable(facts),),
        )


def shared_subnet(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    if "addresses" not in facts.get("network", {}) or not (job.multi_host or job.alone):
        return
    subnets: dict[str, dict[str, bool]] = {}
    for entry in interfaces.usable(facts):
        if ip_address(entry["address"]).version == 4 and (entry["prefix"] or 32) < 32:
            subnet = ip_network((entry["address"], entry["prefix"]), strict=False)
            if not subnet.is_link_local and not subnet.is_loopback:
                device = entry["interface"].partition(":")[0]  # eth0:1 is an alias of eth0
                subnets.setdefault(str(subnet), {})[device] = entry["arp_tuned"]
    for name, devices in subnets.items():
        if len(devices) > 1 and not all(devices.values()):
            yield DoctorFinding(
                "network.shared-subnet",
                NOTE if job.alone else WARNING,
                f"{' and '.join(devices)} are on one subnet, {name}, so replies can leave by "
                "the wrong interface",
                "Give each interface its own subnet, or route by source address and set "
                "net.ipv4.conf.all.arp_ignore=1.",
            )


def mixed_families(job: JobFacts) -> Iterator[DoctorFinding]:
    def family(member: Facts) -> int | None:
        addresses = interfaces.backend_addresses(member, job.backend)
        return ip_address(addresses[0]).version if addresses else None

    groups = group_by(job.members, family)
    if 4 in groups and 6 in groups:
        yield DoctorFinding(
            "network.mixed-families",
            FAILURE,
            f"{job.backend} would use IPv4 on some hosts and IPv6 on others",
            f"Set {_VARIABLES[job.backend]} on each host to an interface of the same family.",
            tuple(f"IPv{version}: {name_members(groups[version])}" for version in (4, 6)),
        ).at(groups[6] if len(groups[6]) <= len(groups[4]) else groups[4])


def broken_links(job: JobFacts) -> Iterator[DoctorFinding]:
    evidence, members = _broken(job, own=False)
    if evidence:
        yield DoctorFinding(
            "network.link",
            FAILURE,
            f"some hosts cannot connect to others on the addresses that {job.backend} would use",
            "Allow TCP on all ports between the job's hosts, in both directions, or set "
            f"{_VARIABLES[job.backend]} to a network that they share.",
            evidence,
        ).at(members)
    evidence, members = _broken(job, own=True)
    if evidence:
        yield DoctorFinding(
            "network.commcheck-link",
            WARNING,
            "some hosts cannot connect to others on the addresses of commcheck's own links, so "
            "checked calls would go through the store, which is slower",
            f"Allow TCP between the job's hosts there, or set {GLOO_VARIABLE} to a network that "
            "they share. COMMCHECK_LINKS=0 chooses the store without trying.",
            evidence,
        ).at(members)


def _broken(job: JobFacts, own: bool) -> tuple[tuple[str, ...], list[Facts]]:
    """A line for each address that failed, commcheck's `own` or the backend's, and whom it hits."""
    callers: dict[tuple[str, str, str], list[str]] = {}
    for caller in job.members:
        for link in caller.get("broken_links", []):
            if (link.get("backend") == OWN_LINKS) == own:
                failure = job.member(link["id"])["host"], link["address"], link["error"]
                callers.setdefault(failure, []).append(caller["host"])
    hosts = {host for (target, _, _), names in callers.items() for host in (target, *names)}
    evidence = tuple(
        f"{some(names)} -> {target} ({address}): {error}"
        for (target, address, error), names in callers.items()
    )
    return evidence, [member for member in job.members if member["host"] in hosts]


def corruption(job: JobFacts) -> Iterator[DoctorFinding]:
    if garbled := [member for member in job.members if member.get("garbled")]:
        yield DoctorFinding(
            "network.corruption",
            FAILURE,
            f"the findings of {name_members(garbled)} changed on their way to rank 0",
            FIND_THE_BAD_LINK,
        ).at(garbled)


def _usable(facts: Facts) -> str:
    names = dict.fromkeys(entry["interface"] for entry in interfaces.usable(facts))
    return f"usable interfaces: {some(names, limit=16) or 'none'}"
