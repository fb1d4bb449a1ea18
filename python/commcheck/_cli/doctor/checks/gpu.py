"""GPUs, the driver, and torch's build."""

import re
from collections.abc import Iterator

from commcheck._base import nccl_shares_gpus
from commcheck._cli.doctor.facts import Facts, JobFacts, group_by
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding, some

_FIRST_CUDA_WITH_MINOR_COMPATIBILITY = 11
# Jetson's GPUs. They run no other GPU's machine code, and no other runs theirs.
_INTEGRATED = (53, 62, 72, 87, 101)
_RENUMBERED = {101, 110}  # one GPU, before and after CUDA 13


def no_code_for_gpu(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    gpu, build = facts.get("gpu", {}), facts.get("build", {})
    if not build.get("cuda") or not gpu.get("architectures"):
        return
    for name, capability in dict.fromkeys((d["name"], d["capability"]) for d in gpu["devices"]):
        kinds = {_runs_as(target, capability) for target in gpu["architectures"]}
        if "sm" in kinds:
            continue
        evidence = [f"torch {build['torch']} has code for {' '.join(gpu['architectures'])}"]
        if "compute" in kinds:
            evidence.append("the driver must compile its PTX first, which can look like a freeze")
        yield DoctorFinding(
            "gpu.architecture",
            WARNING if "compute" in kinds and gpu.get("kernel_ran") else FAILURE,
            f"this CUDA {build['cuda']} build of torch has no code for {name} (sm_{capability})",
            f"Install a torch whose torch.cuda.get_arch_list() covers sm_{capability}.",
            tuple(evidence),
        )


def driver_too_old(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    build = facts.get("build", {})
    if _driver_is_too_old(facts):
        yield DoctorFinding(
            "gpu.driver",
            FAILURE if _wants_gpus(facts, job) else NOTE,
            f"the driver is too old: it runs CUDA {build['driver_cuda']}, and torch "
            f"{build['torch']} needs CUDA {build['cuda']}",
            f"Update the NVIDIA driver, or install a torch built for CUDA {build['driver_cuda']}.",
            (f"driver {build['driver']}",) if "driver" in build else (),
        )


def unusable(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    gpu, build = facts.get("gpu", {}), facts.get("build", {})
    if "devices" not in gpu or "torch" not in build or _driver_is_too_old(facts):
        return
    required = job.requested_backend == "nccl"
    if gpu["devices"] and (build["has_nccl"] or job.backend != "nccl"):
        return
    if gpu["devices"] or required or ("driver" in build and _wants_gpus(facts, job)):
        # A host with a driver may have been given no GPU on purpose; a fault makes torch warn.
        complaints = tuple(gpu.get("unavailable", []))
        yield DoctorFinding(
            "gpu.unusable",
            FAILURE if job.backend == "nccl" else WARNING if complaints else NOTE,
            f"torch {build['torch']} " + ("has no NCCL" if gpu["devices"] else "sees no GPU"),
            "Check nvidia-smi, CUDA_VISIBLE_DEVICES and that the job was given GPUs."
            if build["cuda"] and not gpu["devices"]
            else "Install a CUDA build of torch with NCCL, or pass --backend gloo.",
            complaints,
        )


def kernel_or_copy(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    gpu, fault = facts.get("gpu", {}), facts.get("faults", {}).get("gpu")
    if fault and fault["kind"] == "no-time":
        return
    if "wrong_copy" in gpu:
        yield _bad_copy(facts, f"a copy from {gpu['wrong_copy']} delivered wrong bytes")
    elif fault and gpu.get("stage") == "copy":
        yield _bad_copy(facts, f"{fault['step']} {fault['how']}")
    elif fault and "step" in gpu:
        yield DoctorFinding(
            "gpu.kernel",
            FAILURE,
            f"{fault['step']} {fault['how']}",
            "Mend any other GPU finding first. Then look in nvidia-smi for other users of the "
            "GPU, and in dmesg for Xid errors.",
            tuple(fault["output"]),
        )


def shared_gpu(job: JobFacts) -> Iterator[DoctorFinding]:
    # Each rank's NCCL looks at all ranks.
    if job.backend != "nccl" or all(
        nccl_shares_gpus(member["settings"], member.get("build", {}).get("nccl"))
        for member in job.punctual
    ):
        return

    def gpu_of(member: Facts) -> tuple[str, str, str | None]:
        uuid = member["gpu"]["devices"][member["gpu"]["own"]]["uuid"]
        return member["network_id"], uuid, member["settings"].get("NCCL_HOSTID")

    with_gpus = (member for member in job.members if member.get("gpu", {}).get("devices"))
    for (_, uuid, _), members in group_by(with_gpus, gpu_of).items():
        if len(members) > 1:
            yield DoctorFinding(
                "gpu.shared",
                FAILURE,
                f"{len(members)} ranks would use one GPU, {uuid}, which NCCL refuses",
                "Start at most one rank for each GPU, each with its own LOCAL_RANK or "
                "CUDA_VISIBLE_DEVICES. If the job uses Gloo, pass --backend gloo. From NCCL "
                "2.30, NCCL_MULTI_RANK_GPU_ENABLE=1 on every rank allows sharing.",
                tuple(
                    f"rank {member['rank']}: local rank {member['launch']['local_rank']}, "
                    f"{len(member['gpu']['devices'])} visible"
                    for member in members
                ),
            ).at(members)


def _bad_copy(facts: Facts, message: str) -> DoctorFinding:
    pcie = facts.get("system", {}).get("pcie", {})
    causes = []
    if pcie.get("acs_bridges"):
        causes.append(f"likely cause: PCIe ACS is on at {some(pcie['acs_bridges'])}")
    if pcie.get("iommu"):
        causes.append("likely cause: the IOMMU translates the GPUs' addresses")
    if not pcie.get("acs_readable"):
        causes.append("PCIe ACS may be on; only root can tell (lspci -vvv | grep ACSCtl)")
    return DoctorFinding(
        "gpu.copy",
        FAILURE,
        message,
        "On bare metal, turn off PCIe ACS and the IOMMU (VT-d, AMD-Vi) in the firmware. Until "
        "then, NCCL_P2P_DISABLE=1 makes NCCL avoid direct copies.",
        tuple(causes or ["neither PCIe ACS nor the IOMMU is on here; a hypervisor can hide both"]),
    )


def _runs_as(target: str, capability: int) -> str | None:
    """`sm` if this target's machine code runs on the GPU, `compute` if its PTX does."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", target)):
        return None
    kind, number, suffix = match[1], int(match[2]), match[3]
    if number == capability or {number, capability} == _RENUMBERED:
        return kind
    if suffix == "a" or number > capability:
        return None
    portable = kind == "compute" and not suffix
    integrated = number in _INTEGRATED or capability in _INTEGRATED
    same_family = number // 10 == capability // 10 and not integrated
    return kind if same_family or portable else None


def _driver_is_too_old(facts: Facts) -> bool:
    build = facts.get("build", {})
    if not build.get("cuda") or not build.get("driver_cuda"):
        return False
    needed, present = (
        [int(n) for n in build[key].split(".")[:2]] for key in ("cuda", "driver_cuda")
    )
    if needed[0] >= _FIRST_CUDA_WITH_MINOR_COMPATIBILITY:
        return present[0] < needed[0]
    return present < needed


def _wants_gpus(facts: Facts, job: JobFacts) -> bool:
    hidden = facts["settings"].get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return job.requested_backend == "nccl" or (job.requested_backend == "auto" and not hidden)
