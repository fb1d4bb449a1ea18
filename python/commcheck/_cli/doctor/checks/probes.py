"""Probes that crashed, hung or raised, the final collectives among them."""

from collections.abc import Iterator

from commcheck._cli.doctor.checks.network import FIND_THE_BAD_LINK
from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, DoctorFinding

_TORCH = ("torch.import", "Run `python -c 'import torch'` there, and repair the installation.")
_SSL = (
    "environment.openssl",
    "Python's ssl module and the OpenSSL that it loads do not fit. Check LD_LIBRARY_PATH and "
    "OPENSSL_CONF, and activate only the job's environment.",
)
_OTHER = ("run.probe", "Try that step by hand on that host.")
_WRONG_DATA = ("raised CorruptionError", "raised ArithmeticError")
_BY_PROBE = {
    "collectives": (
        "collectives.failed",
        "Start with the rank whose error differs. Rerun with TORCH_CPP_LOG_LEVEL=INFO or "
        "NCCL_DEBUG=INFO under the job's own script for the backend's account. If only the "
        "rendezvous works, compare the MTU along the path.",
    ),
    "network": ("network.lookup", "Add the host's name to /etc/hosts, or repair DNS."),
    "dir": ("dir.hang", "Check the mount and its server."),
}


def failed_probes(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    # Every probe that needs torch fails with it.
    faults = {fault["step"]: (name, fault) for name, fault in facts.get("faults", {}).items()}
    for step, (name, fault) in faults.items():
        if fault["kind"] == "no-time":
            message, fix = "time ran out before every check was done", "Raise --timeout."
            yield DoctorFinding("run.timeout", FAILURE, message, fix, (f"next: {step}",))
            continue
        if step == "import torch":
            check, fix = _TORCH
            fix += " If it is only slow, raise --timeout." if fault["kind"] == "hang" else ""
        elif name == "gpu" and "step" in facts["gpu"]:
            continue  # the GPU checks say more
        elif name == "environment" and "ssl" in step.lower():
            check, fix = _SSL
        elif name == "collectives" and fault["how"].startswith(_WRONG_DATA):
            check, fix = "collectives.failed", FIND_THE_BAD_LINK
        else:
            check, fix = _BY_PROBE.get(name.split()[0], _OTHER)
        yield DoctorFinding(check, FAILURE, f"{step} {fault['how']}", fix, tuple(fault["output"]))
