"""Works out this process's rank, and the store's address, from what the launchers claim."""

import os
import socket
import zlib

from commcheck._base import LOOPBACK, TORCH_PORT, Claim, launcher
from commcheck._cli.bench.findings import MISSING_RANK, USAGE, Abort
from commcheck._cli.bench.launch import mpi
from commcheck._cli.bench.placement import Placement

NO_LAUNCHER = "commcheck-bench"

_JOB_PORTS = range(20000, 29000)  # below the ports that the kernel hands out


def alone() -> Placement:
    listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    return Placement(NO_LAUNCHER, 0, 1, 0, 1, LOOPBACK, port, listener=listener)


def launching_claim(claims: list[Claim]) -> Claim | None:
    """The claim of the launcher that started this process, if one did."""
    for claim in claims:
        if claim.problems:
            raise Abort(USAGE, "; ".join(claim.problems))
    complete = [claim for claim in claims if claim.rank is not None and claim.size is not None]
    if not complete:
        for claim in claims:
            if claim.rank or (claim.size or 1) > 1:
                known, unknown = ("rank", "size") if claim.rank else ("size", "rank")
                raise Abort(
                    USAGE,
                    f"{claim.variables[known]} is set, but no variable gives the {unknown}; "
                    "set both RANK and WORLD_SIZE, or neither",
                )
        return None
    _require_one_job(complete[0], [claim for claim in claims if claim is not complete[0]])
    return complete[0]


def _require_one_job(inner: Claim, others: list[Claim]) -> None:
    """Otherwise each part would pass by itself, with no traffic between the parts."""
    joining, variable = inner.size or 1, inner.variables["size"]
    agents = os.environ.get("GROUP_WORLD_SIZE", "")
    if inner.launcher == launcher.TORCHRUN and agents.isdecimal():
        joining, variable = int(agents), "torchrun's --nnodes"
    for outer in others:
        if outer.size is not None and outer.size > joining:
            raise Abort(
                MISSING_RANK,
                f"{outer.launcher} started {outer.size} processes ({outer.variables['size']}), "
                f"but only {joining} would join this run ({variable})",
            )


def under_launcher(claim: Claim, claims: list[Claim], timeout: float) -> Placement:
    assert claim.rank is not None and claim.size is not None
    from_torch = claim.launcher in (launcher.TORCHRUN, launcher.ENVIRONMENT)
    address = os.environ.get("MASTER_ADDR", "").strip() or None
    port = next((other.master_port for other in claims if other.master_port), None)
    job_id = claim.job_id
    if address is None and claim.size in (1, claim.local_size):
        address = LOOPBACK
    if claim.launcher == launcher.MPICH and not (address and port):
        first_host, job_id = mpi.ask_pmi(claim.rank, timeout) or (None, None)
        address = address or first_host
    if claim.launcher == launcher.OPEN_MPI:
        address = address or mpi.ask_pmix()
    first_on_master = None
    if address is None and (source := next((each for each in claims if each.master_addr), None)):
        address = source.master_addr
        first_on_master = source.first_on_master if source.size == claim.size else None
    if address is None:
        advice = "set MASTER_ADDR to the host of rank 0, in the environment of every rank"
        raise Abort(USAGE, advice)
    if port is None:
        # Two jobs on one host must not join each other's store.
        by_job = _JOB_PORTS[zlib.crc32(os.fsencode(job_id or "")) % len(_JOB_PORTS)]
        port = TORCH_PORT if from_torch or not job_id else by_job
    return Placement(
        claim.launcher,
        claim.rank,
        claim.size,
        claim.local_rank,
        claim.local_size,
        address,
        port,
        agent_hosts_store=launcher.agent_hosts_store(os.environ),
        first_on_master=first_on_master,
    )
