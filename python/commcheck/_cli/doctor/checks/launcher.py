"""One process's launcher variables."""

from collections.abc import Iterator

from commcheck._base import ENVIRONMENT, TORCHRUN
from commcheck._cli.doctor.facts import Facts, JobFacts, Section
from commcheck._cli.doctor.findings import FAILURE, NOTE, WARNING, DoctorFinding

_MEANING = (
    "WORLD_SIZE counts the processes on all nodes, not the nodes, and RANK runs from 0 to "
    "WORLD_SIZE - 1."
)


def unreadable_variables(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    launch = facts["launch"]
    problems = [problem for claim in launch["claims"] for problem in claim["problems"]]
    if (raw := launch["raw_address"]) and raw != raw.strip():
        problems.append(f"MASTER_ADDR={raw!r} has white space, which torch takes for the name")
    if launch["port"] == 0 and launch["size"] > 1:
        problems.append("MASTER_PORT=0 gives the other ranks no port to connect to")
    if launch["local_size"] and launch["local_size"] > launch["size"]:
        problems.append(f"{launch['local_size']} ranks on this host, but {launch['size']} in all")
    if problems:
        sizes = any("SIZE" in problem for problem in problems)
        yield DoctorFinding(
            "launcher.invalid",
            FAILURE,
            "a launcher variable has a value that cannot work",
            "Correct it where the job is launched." + (f" {_MEANING}" if sizes else ""),
            tuple(problems),
        )


def missing_variables(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    launch = facts["launch"]
    if launch["processes"] == 1 and not facts["rank"]:
        return
    size = next((claim["size"] for claim in launch["claims"] if claim["size"]), None)
    needed = {
        "RANK": launch["rank"],
        "WORLD_SIZE": size,
        "MASTER_ADDR": launch["address"],
        "MASTER_PORT": launch["port"],
    }
    unreadable = {p.partition("=")[0] for claim in launch["claims"] for p in claim["problems"]}
    if missing := [name for name, got in needed.items() if got is None and name not in unreadable]:
        yield DoctorFinding(
            "launcher.missing",
            FAILURE,
            f"the job has several ranks, but no {' and no '.join(missing)}",
            "Export RANK, WORLD_SIZE, MASTER_ADDR (rank 0's host) and MASTER_PORT on every rank, "
            "or start the job with torchrun.",
        )
    elif launch["assumed"]:
        yield DoctorFinding(
            "launcher.assumed",
            NOTE,
            f"doctor assumed {' and '.join(launch['assumed'])}",
            "Export the values that the job uses, so that doctor tries the same address.",
        )


def rank_0_elsewhere(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    launch = facts["launch"]
    if launch["hosts_store"] and facts["rank"]:
        yield DoctorFinding(
            "launcher.first-node",
            NOTE,
            f"rank 0 is not on the step's first node, {launch['address']}, so a job that takes "
            "that node for MASTER_ADDR would hang",
            "Set MASTER_ADDR to the host of the task with SLURM_PROCID=0.",
        )


def contradictions(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    """Compares torch's variables with those of the launcher around them."""
    claims = facts["launch"]["claims"]
    if len(claims) < 2 or claims[0]["launcher"] not in (ENVIRONMENT, TORCHRUN):
        return
    inner, outer = claims[:2]
    if inner["size"] and outer["size"] and inner["size"] != outer["size"]:
        if not _one_agent_per_task(inner, outer):
            yield DoctorFinding(
                "launcher.contradiction",
                # A job step may run several independent torchruns on purpose.
                WARNING if inner["launcher"] == TORCHRUN else FAILURE,
                f"{_variable(inner, 'size')} contradicts {_variable(outer, 'size')}",
                f"{_MEANING} Set WORLD_SIZE=${outer['variables']['size']} and "
                f"RANK=${outer['variables'].get('rank', '...')}, or start one torchrun a node.",
                (f"{outer['launcher']} started {outer['size']} processes",),
            )
    elif inner["launcher"] == ENVIRONMENT and len({inner["rank"], outer["rank"]} - {None}) > 1:
        yield DoctorFinding(
            "launcher.contradiction",
            FAILURE,
            f"RANK contradicts {outer['variables']['rank']}",
            f"Set RANK=${outer['variables']['rank']} inside each task, not before the launch.",
            (f"{_variable(inner, 'rank')}, {_variable(outer, 'rank')}",),
        )


def unused_allocation(facts: Facts, job: JobFacts) -> Iterator[DoctorFinding]:
    launch = facts["launch"]
    launchers = [claim["launcher"] for claim in launch["claims"]]
    if launchers == [ENVIRONMENT] and 1 < launch["size"] < (launch["slurm_tasks"] or 0):
        yield DoctorFinding(
            "launcher.contradiction",
            WARNING,
            f"WORLD_SIZE={launch['size']} is less than SLURM_NTASKS={launch['slurm_tasks']}",
            f"{_MEANING} To use all of Slurm's tasks, set WORLD_SIZE=$SLURM_NTASKS.",
        )


def own_variables_fail(facts: Facts) -> bool:
    job = JobFacts([facts], merged=False)
    findings = [*unreadable_variables(facts, job), *contradictions(facts, job)]
    return any(finding.severity == FAILURE for finding in findings)


def _one_agent_per_task(inner: Section, outer: Section) -> bool:
    """Whether each outer task may have started several ranks, as `srun torchrun` does."""
    if inner["size"] < outer["size"]:
        return False
    if inner["launcher"] == TORCHRUN or outer["size"] == 1:
        return True
    if inner["local_size"]:
        return bool(inner["local_size"] * outer["size"] == inner["size"])
    spawned = inner["local_rank"] is not None and outer["local_size"] == 1
    return bool(spawned and inner["size"] % outer["size"] == 0)


def _variable(claim: Section, field: str) -> str:
    return f"{claim['variables'][field]}={claim[field]}"
