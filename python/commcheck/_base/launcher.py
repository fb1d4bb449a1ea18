"""What each launcher's environment variables say about this process. Imports no torch.

Launchers nest (`srun torchrun ...`), so several may speak at once. `claims` lists the innermost
first, and leaves it to the caller to judge a contradiction.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

ENVIRONMENT = "environment"  # RANK and WORLD_SIZE set by a script or by Kubernetes
TORCHRUN = "torchrun"
OPEN_MPI = "Open MPI"
MPICH = "MPICH"
SLURM = "Slurm"

LOOPBACK = "127.0.0.1"
TORCH_PORT = 29500

# Slurm numbers the batch, extern and interactive steps from here up; srun did not start them.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0

_INTEGERS = ("rank", "size", "local_rank", "local_size", "master_port")


@dataclass(frozen=True)
class Claim:
    """One launcher's account. A field is None if the launcher is silent or its value unreadable."""

    launcher: str
    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    first_on_master: bool | None = None
    """Whether this is the first process on `master_addr`, where rank 0 need not be there."""
    job_id: str | None = None
    """The same on every rank of one launch."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """For each field, the variable it came from, such as {"size": "WORLD_SIZE"}."""
    problems: tuple[str, ...] = ()
    """A sentence for each value that is unreadable or out of range."""


def claims(environ: Mapping[str, str] = os.environ) -> list[Claim]:
    """The claims of every launcher that left a trace, innermost first."""
    mpi, slurm = (_open_mpi(environ), _mpich(environ)), _slurm(environ)
    if slurm and any(mpi):
        # The step is that of mpirun's daemons, and may lack the node on which mpirun runs rank 0.
        slurm = replace(slurm, master_addr=None, first_on_master=None)
    return [claim for claim in (_torch(environ), *mpi, slurm) if claim is not None]


def agent_hosts_store(environ: Mapping[str, str]) -> bool:
    """Whether torchrun's agent listens on MASTER_PORT, so that rank 0 must not."""
    return environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def first_host(nodelist: str) -> str:
    """The first name in a Slurm host list: `gpu[07-09,12],cpu1` gives `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodelist).split(",")[0].strip()


def _torch(environ: Mapping[str, str]) -> Claim | None:
    variables = {
        "rank": "RANK",
        "size": "WORLD_SIZE",
        "local_rank": "LOCAL_RANK",
        "local_size": "LOCAL_WORLD_SIZE",
        "master_addr": "MASTER_ADDR",
        "master_port": "MASTER_PORT",
        "job_id": "TORCHELASTIC_RUN_ID",
    }
    if not any(environ.get(name, "").strip() for name in variables.values()):
        return None
    return _read(TORCHRUN if "TORCHELASTIC_RUN_ID" in environ else ENVIRONMENT, environ, variables)


def _open_mpi(environ: Mapping[str, str]) -> Claim | None:
    if "OMPI_COMM_WORLD_RANK" not in environ:
        return None
    variables = {
        "rank": "OMPI_COMM_WORLD_RANK",
        "size": "OMPI_COMM_WORLD_SIZE",
        "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
        "local_size": "OMPI_COMM_WORLD_LOCAL_SIZE",
        "job_id": "PMIX_NAMESPACE",
    }
    return _read(OPEN_MPI, environ, variables)


def _mpich(environ: Mapping[str, str]) -> Claim | None:
    # `srun --mpi=pmi2` sets PMI_RANK too, but not the local rank.
    if "PMI_RANK" not in environ or ("MPI_LOCALRANKID" not in environ and _in_srun(environ)):
        return None
    variables = {
        "rank": "PMI_RANK",
        "size": "PMI_SIZE",
        "local_rank": "MPI_LOCALRANKID",
        "local_size": "MPI_LOCALNRANKS",
    }
    return _read(MPICH, environ, variables)


def _slurm(environ: Mapping[str, str]) -> Claim | None:
    if not _in_srun(environ):
        return None
    variables = {
        "rank": "SLURM_PROCID",
        "size": _first_set(environ, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        "local_rank": "SLURM_LOCALID",
        "local_size": _first_set(environ, "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"),
        "master_addr": _first_set(environ, "SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"),
        "job_id": "SLURM_JOB_ID",
    }
    tasks, nodes = variables["local_size"], variables["master_addr"]
    on_node = _tasks_on_node(environ.get(tasks, ""), environ.get("SLURM_NODEID", ""))
    # The node's own list of tasks holds also where SLURM_NODEID is no index into the counts.
    if own := environ.get("SLURM_GTIDS"):
        tasks = variables["local_size"] = "SLURM_GTIDS"
        on_node = str(len(own.split(",")))
    decoded = {
        tasks: on_node,
        nodes: first_host(environ.get(nodes, "")),
        "SLURM_JOB_ID": f"{environ.get('SLURM_JOB_ID', '')}.{environ['SLURM_STEP_ID']}",
    }
    claim = _read(SLURM, {**environ, **decoded}, variables)
    return replace(claim, first_on_master=_is_first_task_on_first_node(claim, environ))


def _is_first_task_on_first_node(claim: Claim, environ: Mapping[str, str]) -> bool | None:
    """No variable names rank 0's node: topology order or `-m arbitrary` may put it anywhere."""
    if claim.master_addr is None or claim.local_rank is None:
        return None
    if name := environ.get("SLURMD_NODENAME"):
        return claim.local_rank == 0 and name == claim.master_addr
    if index := environ.get("SLURM_NODEID"):
        return claim.local_rank == 0 and index == "0"
    return None


def _in_srun(environ: Mapping[str, str]) -> bool:
    """A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is a single process."""
    step = environ.get("SLURM_STEP_ID", "")
    in_step = "SLURM_PROCID" in environ and step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
    return in_step and not _typed_into_shell(environ)


def _typed_into_shell(environ: Mapping[str, str]) -> bool:
    """Whether task 0 is a shell from `srun --pty`, so that no other task runs this command.

    The variable cannot tell alone: steps started from that shell, or from salloc's, inherit it.
    """
    if "SLURM_PTY_PORT" not in environ or environ["SLURM_PROCID"] != "0":
        return False
    try:
        task = int(environ["SLURM_TASK_PID"])
        after_name = Path(f"/proc/{task}/stat").read_bytes().rpartition(b")")[2]
        _, _, group, _, terminal, *_ = after_name.split()
    except (KeyError, ValueError, OSError):
        return True
    # Only an interactive shell has a terminal and gives each command its own process group.
    return int(terminal) != 0 and int(group) != os.getpgrp()


def _first_set(environ: Mapping[str, str], preferred: str, fallback: str) -> str:
    return preferred if preferred in environ else fallback


def _tasks_on_node(tasks_per_node: str, node: str) -> str:
    """Looks a node up in Slurm's `8(x2),4`. Empty if it is not there."""
    if not node.isdecimal():
        return ""
    nodes_seen = 0
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", tasks_per_node):
        nodes_seen += int(repeats or 1)
        if int(node) < nodes_seen:
            return str(tasks)
    return ""


def _read(launcher: str, environ: Mapping[str, str], variables: Mapping[str, str]) -> Claim:
    texts = {key: environ.get(name, "").strip() for key, name in variables.items()}
    texts = {key: text for key, text in texts.items() if text}
    numbers: dict[str, int] = {}
    problems = []
    for key in _INTEGERS:
        if key not in texts:
            continue
        lowest = 1 if key.endswith("size") else 0
        highest = 65535 if key == "master_port" else 2**31 - 1
        if re.fullmatch(r"[0-9]{1,10}", texts[key]) and lowest <= int(texts[key]) <= highest:
            numbers[key] = int(texts[key])
        else:
            problems.append(
                f"{variables[key]}={texts[key]!r} is not a whole number from {lowest} to {highest}"
            )
    for index, count in (("rank", "size"), ("local_rank", "local_size")):
        if index in numbers and count in numbers and numbers[index] >= numbers[count]:
            problems.append(
                f"{variables[index]}={numbers[index]} is not below "
                f"{variables[count]}={numbers[count]}"
            )
    return Claim(
        launcher,
        rank=numbers.get("rank"),
        size=numbers.get("size"),
        local_rank=numbers.get("local_rank"),
        local_size=numbers.get("local_size"),
        master_addr=texts.get("master_addr"),
        master_port=numbers.get("master_port"),
        job_id=texts.get("job_id"),
        variables={key: variables[key] for key in texts},
        problems=tuple(problems),
    )
