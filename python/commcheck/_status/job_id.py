"""The name of one run of a job, on which its ranks agree without waiting for each other."""

import os
import re
import sys
import time
import uuid
from typing import Any, NamedTuple

from commcheck._base import Identity, clip
from commcheck._protocol import seal, unseal
from commcheck._store import Connection, StoreClient

JOB_KEY = "job"
JOB_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")


class Job(NamedTuple):
    id: str  # new for each restart and each init_process_group; it names the job's folder
    size: int
    started: float = 0.0  # Unix time
    program: str = ""
    store: str = ""  # HOST:PORT


def new_job(client: StoreClient, size: int) -> Job:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
    host = f"[{client.host}]" if ":" in client.host else client.host
    program = clip(os.path.basename(sys.argv[0] if sys.argv else ""), 80)
    return Job(name, size, time.time(), program, f"{host}:{client.port}" if client.port else "")


def join_job(store: Connection, own: Job, me: Identity, last_joined: str) -> Job:
    """The first rank's proposal. Keys outlive a restart, so it may have to replace an old one.

    That shows in that this rank has joined it before, or its machine has counted a restart since.
    """
    proposal = seal([own, me.machine, me.restart], JOB_KEY)
    standing = store.propose(JOB_KEY, proposal)
    match unseal(standing, JOB_KEY):
        case [fields, machine, restart] if job := unpack_job(fields):
            restarted = machine == me.machine and restart != me.restart
            if job.id != last_joined and job.size == own.size and not restarted:
                return job
    return read_job(store.propose(JOB_KEY, proposal, standing)) or own


def read_job(value: bytes) -> Job | None:
    match unseal(value, JOB_KEY):
        case [fields, *_]:
            return unpack_job(fields)
    return None


def unpack_job(fields: Any) -> Job | None:
    match fields:
        case [str(name), int(size), float(started), str(program), str(store)]:
            if name.replace("-", "").isalnum() and len(name) <= 64 and 0 < size <= 1 << 20:
                return Job(name, size, started, clip(program, 80), clip(store, 300))
    return None
