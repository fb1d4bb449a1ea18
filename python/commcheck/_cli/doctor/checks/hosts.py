"""What differs between hosts."""

from collections.abc import Iterator
from functools import partial

from commcheck._cli.doctor.facts import Facts, JobFacts, group_by
from commcheck._cli.doctor.findings import (
    FAILURE,
    NOTE,
    WARNING,
    DoctorFinding,
    Severity,
    name_members,
)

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
        groups = group_by(job.members, partial(_version, name))
        groups.pop(None, None)  # why a version is unknown is another finding
        if len(groups) > 1:
            severity = FAILURE if name == "NCCL" and job.backend == "nccl" else WARNING
            fix = f"Use the same {name} on every host."
            yield _difference("hosts.version", severity, f"the {name} version", fix, groups)


def settings_differ(job: JobFacts) -> Iterator[DoctorFinding]:
    names = {name for member in job.members for name in member["settings"] if "NCCL_" in name}
    for name in sorted(names.difference(_OWN_TO_EACH)):
        groups = group_by(job.members, partial(_setting, name))
        if len(groups) > 1:
            expected = name in _NAMES_HARDWARE and None not in groups
            fix = f"Export the same {name} on every host"
            fix += ", unless their hardware differs." if name in _NAMES_HARDWARE else "."
            yield _difference("hosts.setting", NOTE if expected else WARNING, name, fix, groups)


def _version(name: str, member: Facts) -> str | None:
    return versions(member)[name]


def _setting(name: str, member: Facts) -> str | None:
    return member["settings"].get(name)


def _difference(
    check: str, severity: Severity, subject: str, fix: str, groups: dict[str | None, list[Facts]]
) -> DoctorFinding:
    """Blames all but the largest group; on a tie, all but that of the lowest rank."""
    ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
    evidence = tuple(
        f"{'not set' if value is None else value or 'empty'}: {name_members(members)}"
        for value, members in ordered
    )
    finding = DoctorFinding(check, severity, f"{subject} differs between ranks", fix, evidence)
    return finding.at(member for _, members in ordered[1:] for member in members)
