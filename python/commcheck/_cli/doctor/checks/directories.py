"""What `--dir` found."""

from collections.abc import Iterator

from commcheck._cli.doctor.facts import Facts, JobFacts
from commcheck._cli.doctor.findings import FAILURE, WARNING, DoctorFinding, name_members
from commcheck._cli.numbers import format_size

_NEARLY_FULL = 64 << 20
_PROBLEMS = {
    "missing": ("does not exist or is not a directory", "Create or mount it on every host."),
    "unwritable": ("is not writable", "Mount it read-write, and let the job's user write to it."),
    "full": ("is full", "Free space or inodes there, or raise the quota."),
}


def unusable(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    for path, found in facts.get("directories", {}).items():
        if problem := found.get("problem"):
            state, fix = _PROBLEMS[problem]
            evidence = (found["error"],)
            yield DoctorFinding(f"dir.{problem}", FAILURE, f"{path} {state}", fix, evidence)
        # Some network file systems report 0 free, though the write succeeded.
        elif 0 < found.get("free", 0) < _NEARLY_FULL:
            evidence = (f"less than {format_size(_NEARLY_FULL)} is free",)
            fix = _PROBLEMS["full"][1]
            yield DoctorFinding("dir.full", WARNING, f"{path} is nearly full", fix, evidence)


def not_shared(job: JobFacts) -> Iterator[DoctorFinding]:
    blind: dict[tuple[str, str], list[Facts]] = {}
    for member in job.members:
        for path_and_writer in member.get("unshared", {}).items():
            blind.setdefault(path_and_writer, []).append(member)
    for (path, writer), members in blind.items():
        yield DoctorFinding(
            "dir.not-shared",
            FAILURE,
            f"{path} is not shared by all ranks",
            "Use an absolute path on a file system that every host mounts.",
            (
                f"{name_members([job.member(writer)])} wrote a file there",
                f"{name_members(members)} cannot see it",
            ),
        ).at(members)
