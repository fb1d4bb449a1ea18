"""The ranks that came, against those that should have."""

from collections.abc import Iterator

from commcheck._base import name_ranks
from commcheck._cli.doctor.facts import JobFacts, group_by
from commcheck._cli.doctor.findings import FAILURE, WARNING, DoctorFinding, name_members, some

_MOST_RANKS = 1 << 20  # a mistyped WORLD_SIZE must not exhaust memory


def sizes_differ(job: JobFacts) -> Iterator[DoctorFinding]:
    groups = group_by(job.members, lambda member: member["launch"]["size"])
    if len(groups) > 1:
        yield DoctorFinding(
            "ranks.size",
            FAILURE,
            "the ranks disagree on WORLD_SIZE",
            "Give every rank the same WORLD_SIZE: the number of processes on all nodes.",
            tuple(f"{size}: {name_members(members)}" for size, members in groups.items()),
        ).at(job.members)
    elif len(job.members) > (size := next(iter(groups))):
        yield DoctorFinding(
            "ranks.size",
            FAILURE,
            f"{len(job.members)} processes came, but WORLD_SIZE={size}",
            f"Set WORLD_SIZE={len(job.members)}: it counts processes, not nodes.",
        ).at(job.members)


def duplicate_ranks(job: JobFacts) -> Iterator[DoctorFinding]:
    groups = group_by(job.members, lambda member: member["rank"])
    if shared := {rank: members for rank, members in groups.items() if len(members) > 1}:
        yield DoctorFinding(
            "ranks.duplicate",
            FAILURE,
            f"duplicate {name_ranks(shared)}: claimed by more than one process",
            "Give each process its own RANK: node number x ranks per node + LOCAL_RANK.",
            tuple(
                f"rank {rank}: {len(members)} processes, on {some(m['host'] for m in members)}"
                for rank, members in shared.items()
            ),
        ).at(member for members in shared.values() for member in members)


def absent_ranks(job: JobFacts) -> Iterator[DoctorFinding]:
    if not job.merged:
        return
    size = min(max(member["launch"]["size"] for member in job.members), _MOST_RANKS)
    if absent := sorted(set(range(size)) - {member["rank"] for member in job.punctual}):
        yield DoctorFinding(
            "ranks.absent",
            FAILURE,
            f"{name_ranks(absent)} of {size} did not come in time",
            "A rank that started but could not connect prints its own report: read it. If there "
            "is none, check WORLD_SIZE and that every node was launched, or raise --timeout.",
            (f"came: {name_members(job.punctual)}",),
            ranks=tuple(absent),
        )
    if silent := [member for member in job.members if member.get("silent")]:
        yield DoctorFinding(
            "ranks.silent",
            FAILURE,
            f"{name_members(silent)} came, then stopped answering",
            "See whether the process was killed or its host froze, and read its own output.",
        ).at(silent)


def duplicate_local_ranks(job: JobFacts) -> Iterator[DoctorFinding]:
    for host in group_by(job.members, lambda member: member["host"]).values():
        if len(host) > (host[0]["launch"]["local_size"] or len(host)):
            continue  # several launchers stand in for nodes on one machine
        groups = group_by(
            host, lambda m: (m["launch"]["local_rank"], m["settings"].get("CUDA_VISIBLE_DEVICES"))
        )
        for (local_rank, _), members in groups.items():
            if local_rank is not None and len(members) > 1:
                yield DoctorFinding(
                    "ranks.local-duplicate",
                    WARNING,
                    f"{len(members)} ranks of one host have LOCAL_RANK={local_rank}, "
                    "so they would pick the same GPU",
                    "Number the ranks of each host from 0 in LOCAL_RANK.",
                ).at(members)
