"""What differs between hosts."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from commcheck._cli.doctor.facts import Facts, JobFacts, Section, group_by
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding, name_members

_Groups = dict[str | None, list[Facts]]
_OWN_TO_EACH = ("NCCL_HOSTID", "NCCL_DEBUG_FILE")
_NAMES_HARDWARE = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_TOPO_FILE")


def versions(facts: Facts) -> dict[str, str | None]:
    environment, build = facts.get("environment", {}), facts.get("build", {})
    openssl = environment.get("openssl")
    return {
        "Python": environment.get("python"),
        "torch": build.get("torch"),
        "NCCL": build.get("nccl"),
        "driver": build.get("driver"),
        "commcheck": facts["commcheck"],
        "OpenSSL": openssl and openssl.split()[1],
    }


def versions_differ(job: JobFacts) -> Iterator[DoctorFinding]:
    for name in ("Python", "torch", "NCCL", "driver", "commcheck"):
        groups = _by_value(job, versions, name)
        groups.pop(None, None)  # why a version is unknown is another finding
        if len(groups) > 1:
            severity = FAILURE if name == "NCCL" and job.backend == "nccl" else WARNING
            fix = f"Use the same {name} on every host."
            message = f"the {name} version differs between ranks"
            yield _difference(DoctorFinding("hosts.version", severity, message, fix), groups)


def settings_differ(job: JobFacts) -> Iterator[DoctorFinding]:
    names = {name for member in job.members for name in member["settings"] if "NCCL_" in name}
    for name in sorted(names.difference(_OWN_TO_EACH)):
        groups = _by_value(job, lambda member: member["settings"], name)
        if len(groups) > 1:
            severity = NOTE if name in _NAMES_HARDWARE and None not in groups else WARNING
            fix = f"Export the same {name} on every host"
            fix += ", unless their hardware differs." if name in _NAMES_HARDWARE else "."
            message = f"{name} differs between ranks"
            yield _difference(DoctorFinding("hosts.setting", severity, message, fix), groups)


def _by_value(job: JobFacts, read: Callable[[Facts], Section], name: str) -> _Groups:
    return group_by(job.members, lambda member: read(member).get(name))


def _difference(finding: DoctorFinding, groups: _Groups) -> DoctorFinding:
    """Blames all but the largest group; on a tie, all but that of the lowest rank."""
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    evidence = tuple(
        f"{'not set' if value is None else value or 'empty'}: {name_members(members)}"
        for value, members in ordered
    )
    return replace(finding, evidence=evidence).at(m for _, members in ordered[1:] for m in members)
