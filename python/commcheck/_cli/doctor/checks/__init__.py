"""The checks. Each is a pure function that yields findings; add one to a list below.

A rank check takes one process's facts and the job, and findings that differ only in evidence are
merged across ranks. A job check takes the job, and says itself where a finding applies.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain

from commcheck._base import name_ranks
from commcheck._cli.doctor.checks import (
    directories,
    environment,
    gpu,
    hosts,
    imports,
    launcher,
    master,
    network,
    probes,
    ranks,
    resources,
)
from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, DoctorFinding

RANK_CHECKS: list[Callable[[Facts, JobFacts], Iterable[DoctorFinding]]] = [
    launcher.unreadable_variables,
    launcher.missing_variables,
    launcher.rank_0_elsewhere,
    launcher.contradictions,
    launcher.unused_allocation,
    master.port_taken,
    master.store_out_of_reach,
    network.gloo_interface,
    network.nccl_interface,
    network.nccl_comm_id,
    network.loopback,
    network.shared_subnet,
    gpu.no_code_for_gpu,
    gpu.driver_too_old,
    gpu.unusable,
    gpu.kernel_or_copy,
    resources.shared_memory,
    resources.descriptors,
    resources.locked_memory,
    environment.mixed_interpreters,
    environment.foreign_paths,
    environment.openssl,
    environment.ca_bundles,
    imports.failing_imports,
    imports.duplicate_libraries,
    imports.cuda_at_import,
    directories.unusable,
    probes.failed_probes,
]

JOB_CHECKS: list[Callable[[JobFacts], Iterable[DoctorFinding]]] = [
    ranks.sizes_differ,
    ranks.duplicate_ranks,
    ranks.absent_ranks,
    ranks.duplicate_local_ranks,
    gpu.shared_gpu,
    network.mixed_families,
    network.broken_links,
    network.corruption,
    hosts.versions_differ,
    hosts.settings_differ,
    directories.not_shared,
]

_BLOCKING = ("launcher.", "ranks.", "network.", "gpu.", "torch.", "run.")


def run_checks(job: JobFacts) -> list[DoctorFinding]:
    alike: dict[DoctorFinding, dict[tuple[str, ...], list[Facts]]] = {}
    for check in RANK_CHECKS:
        for member in job.members:
            for finding in check(member, job):
                by_evidence = alike.setdefault(replace(finding, evidence=()), {})
                by_evidence.setdefault(finding.evidence, []).append(member)
    findings = [_merge(finding, by_evidence) for finding, by_evidence in alike.items()]
    return findings + [finding for check in JOB_CHECKS for finding in check(job)]


def blocks_collectives(finding: DoctorFinding) -> bool:
    """Whether collectives would only hang, and make the user wait for the same news."""
    return finding.severity == FAILURE and finding.check.startswith(_BLOCKING)


def _merge(
    finding: DoctorFinding, by_evidence: dict[tuple[str, ...], list[Facts]]
) -> DoctorFinding:
    evidence = tuple(
        f"{name_ranks(m['rank'] for m in members)}: {line}" if len(by_evidence) > 1 else line
        for lines, members in by_evidence.items()
        for line in lines
    )
    return replace(finding, evidence=evidence).at(chain.from_iterable(by_evidence.values()))
