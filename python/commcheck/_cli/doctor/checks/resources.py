"""Shared memory and limits."""

from collections.abc import Iterator

from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding, some
from commcheck._cli.numbers import format_size

_MIB = 1 << 20
_SHM_FLOOR = 16 * _MIB
_SHM_PER_RANK = 128 * _MIB
_USUAL_DESCRIPTORS = 1024
_RDMA_LOCKED_MEMORY = 1024 * _MIB


def shared_memory(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    system = facts.get("system", {})
    if "shm" not in system:
        return
    shm = system["shm"]
    fix = (
        "Enlarge it (docker run --shm-size=8g; in Kubernetes, an emptyDir with medium: Memory), "
        "or remove what dead jobs left there."
    )
    if shm is None:
        yield DoctorFinding("resources.shm", FAILURE, "/dev/shm is missing or not writable", fix)
    # A tmpfs with no size limit reports a total of 0.
    elif shm["total"] and shm["free"] < _SHM_PER_RANK * (facts["launch"]["local_size"] or 1):
        yield DoctorFinding(
            "resources.shm",
            FAILURE if shm["free"] < _SHM_FLOOR else WARNING,
            f"/dev/shm is too small: {format_size(shm['free'] // _MIB * _MIB)} free of "
            f"{format_size(shm['total'])}",
            fix,
            ("data loader workers and NCCL die with a bus error when it fills",),
        )


def descriptors(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    limit, size = facts.get("system", {}).get("descriptors", -1), facts["launch"]["size"]
    if 0 <= limit < max(_USUAL_DESCRIPTORS, 2 * size + 256):
        yield DoctorFinding(
            "resources.descriptors",
            FAILURE if limit < size + 32 else WARNING,
            f"the limit on open file descriptors is {limit}",
            "Raise it: ulimit -n 65536, or docker run --ulimit nofile=65536.",
            ("each peer, and each tensor that a data loader worker shares, takes a descriptor",),
        )


def locked_memory(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    system = facts.get("system", {})
    limit, rdma = system.get("locked_memory", -1), system.get("rdma_devices")
    matters = rdma and facts["settings"].get("NCCL_IB_DISABLE") != "1"
    if 0 <= limit < (_RDMA_LOCKED_MEMORY if matters else _MIB):
        yield DoctorFinding(
            "resources.memlock",
            WARNING if matters else NOTE,
            f"the limit on locked memory is {format_size(limit)}, too low for RDMA",
            "Lift it: ulimit -l unlimited, or docker run --ulimit memlock=-1.",
            (f"RDMA devices: {some(rdma or []) or 'none'}",),
        )
