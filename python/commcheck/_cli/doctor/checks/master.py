"""What is at MASTER_ADDR:MASTER_PORT."""

from collections.abc import Iterator

from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, NOTE, DoctorFinding
from commcheck._cli.doctor.interfaces import is_loopback

_OTHER_PORT = "Choose another MASTER_PORT, the same on every rank"
_STATES = {
    "unresolved": (
        "the name in MASTER_ADDR does not resolve: {address}",
        "Set MASTER_ADDR to the bare name or IP address of rank 0's host, with no scheme or port, "
        "or add the name to DNS or /etc/hosts.",
    ),
    "unreachable": (
        "there is no route to {endpoint}",
        "Set MASTER_ADDR to an address of rank 0's host on a network that this host is on.",
    ),
    "dropped": (
        "packets to {endpoint} are dropped",
        "Open the port in the firewall or security group, and check that the host is up.",
    ),
    "refused": (
        "nothing listens at {endpoint}",
        "Check that rank 0 has started, on that host, with the same MASTER_PORT.",
    ),
    "closes": (
        "something at {endpoint} accepts connections and closes them",
        "This is usually a proxy or service with nothing behind it. Point MASTER_ADDR straight at "
        "rank 0's host, or choose another MASTER_PORT.",
    ),
    "silent": (
        "what listens at {endpoint} never answers: it is not a c10d store, or it is frozen",
        f"{_OTHER_PORT}, or end the process that holds this one.",
    ),
    "not-a-store": ("what listens at {endpoint} is not a c10d store", f"{_OTHER_PORT}."),
    "other-store": (
        "the port is taken: {endpoint} is the c10d store of another job",
        f"{_OTHER_PORT}, or end that job if it is left over.",
    ),
}


def port_taken(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    master = facts.get("master", {})
    # If doctor's own store holds it, this is a second rank 0, which `ranks.duplicate` reports.
    if "bind_error" in master and master.get("state") != "ok":
        evidence = [f"bind: {master['bind_error']}"]
        evidence += [f"held by {master['holder']}"] if master["holder"] else []
        if master.get("state") in ("closes", "silent", "not-a-store", "other-store"):
            evidence.append(_STATES[master["state"]][0].format(endpoint=_endpoint(facts)))
        listener = facts["rank"] if facts["launch"]["hosts_store"] else 0
        yield DoctorFinding(
            "master.port-taken",
            FAILURE,
            f"port {facts['launch']['port']} is taken or forbidden, so rank {listener} cannot "
            "listen on it",
            f"{_OTHER_PORT}, or end the process that holds this one.",
            tuple(evidence),
        )


def store_out_of_reach(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    master, launch = facts.get("master", {}), facts["launch"]
    state = master.get("state")
    if state not in _STATES or ("bind_error" in master and state != "unresolved"):
        return
    message, fix = _STATES[state]
    evidence = [master["detail"]]
    if master["addresses"] and master["addresses"] != [launch["address"]]:
        evidence.append(f"{launch['address']} resolves to {', '.join(master['addresses'])}")
    if state == "refused" and not job.alone:
        if launch["hosts_store"]:
            rank = facts["rank"]
            fix = f"This is rank {rank} and it listens, so MASTER_ADDR is not its host. Make it so."
        elif all(is_loopback(address) for address in master["addresses"]):
            fix += " MASTER_ADDR is a loopback address here, which only rank 0's host can use."
    yield DoctorFinding(
        f"master.{state}",
        # With no job running, nothing should listen.
        NOTE if job.alone and state == "refused" else FAILURE,
        message.format(address=launch["address"], endpoint=_endpoint(facts)),
        fix,
        tuple(evidence),
    )


def _endpoint(facts: Facts) -> str:
    address, port = facts["launch"]["address"], facts["launch"]["port"]
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
