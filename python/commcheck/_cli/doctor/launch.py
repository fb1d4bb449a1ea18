"""This process's rank in the job, from what the launchers claim."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from commcheck import __version__
from commcheck._base import launcher, nccl_file_settings
from commcheck._cli.doctor.facts import Facts, Section
from commcheck._cli.doctor.redact import HIDDEN, is_secret
from commcheck._cli.host import host_name, network_id

_SETTING_PREFIXES = ("NCCL_", "TORCH_NCCL_", "GLOO_")


def identity(environ: Mapping[str, str] = os.environ) -> Facts:
    """The facts that need no probe."""
    launch = read_launch(environ)
    settings = {
        name: HIDDEN if is_secret(name) else value
        for name, value in {**nccl_file_settings(environ), **environ}.items()
        if name.startswith(_SETTING_PREFIXES) or name == "CUDA_VISIBLE_DEVICES"
    }
    return Facts(
        id=os.urandom(8).hex(),
        rank=launch["rank"] or 0,
        host=host_name(),
        network_id=network_id(),
        commcheck=__version__,
        launch=launch,
        settings=settings,
    )


def read_launch(environ: Mapping[str, str]) -> Section:
    claims = launcher.claims(environ)

    def first(field: str, among: list[launcher.Claim] = claims) -> Any:
        values = (getattr(claim, field) for claim in among)
        return next((value for value in values if value is not None), None)

    size = first("size") or 1
    # An outer launcher of another size counts agents, not ranks.
    peers = [claim for claim in claims if claim.size in (None, size)]
    local_size = first("local_size", peers)
    address, port = first("master_addr"), first("master_port")
    assumed = []
    # Under srun or mpirun, scripts choose these themselves.
    if size > 1 and "RANK" not in environ and first("rank") is not None:
        if address is None and local_size == size:
            address = launcher.LOOPBACK
        if address and not environ.get("MASTER_ADDR"):
            assumed.append(f"MASTER_ADDR={address}")
        if not environ.get("MASTER_PORT"):
            port = launcher.TORCH_PORT
            assumed.append(f"MASTER_PORT={port}")
    # Without MASTER_ADDR the store is on Slurm's first node, which rank 0 need not be on.
    hosts_store = (
        None if environ.get("MASTER_ADDR", "").strip() else first("first_on_master", peers)
    )
    if hosts_store is None:
        hosts_store = first("rank") == 0 and not launcher.agent_hosts_store(environ)
    # A script's WORLD_SIZE may understate how many processes its launcher started.
    by_script = bool(claims) and claims[0].launcher == launcher.ENVIRONMENT
    started = first("size", claims[1:]) if by_script else None
    tasks = environ.get("SLURM_NTASKS", "")
    return {
        "claims": [asdict(claim) for claim in claims],
        "rank": first("rank"),
        "size": size,
        "processes": max(size, started or 0),
        "local_rank": first("local_rank", peers),
        "local_size": local_size,
        "claims_many_hosts": any(c.local_size and c.size and c.local_size < c.size for c in claims),
        "address": address,
        "port": port,
        "assumed": assumed,
        "raw_address": environ.get("MASTER_ADDR"),
        "agent_store": launcher.agent_hosts_store(environ),
        "hosts_store": hosts_store,
        "slurm_tasks": int(tasks) if tasks.isdecimal() else None,
    }
