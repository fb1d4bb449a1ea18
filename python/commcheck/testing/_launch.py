"""`run_ranks` with the further controls that commcheck's own fault tests need."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, get_args

from commcheck.testing import _client
from commcheck.testing._faults import DeadRank, Fault, require_int
from commcheck.testing._job import Namespaces, RunRequest, StoreKind, has_failed
from commcheck.testing._report import conclude, skip
from commcheck.testing._shipping import pack

_MAX_RANKS = 256

# Installed modules that test modules have imported. The server loads them for later runs.
_learned: dict[str, None] = {}


def launch(
    fn: Callable[[int], Any],
    world_size: int,
    *,
    backend: str = "gloo",
    hosts: int = 1,
    timeout: float | timedelta = 60,
    faults: Iterable[Fault] = (),
    store: StoreKind = "agent",
    init: bool = True,
    group_timeout: float | timedelta | None = None,
    timings: Mapping[str, float] | None = None,
    preload: Iterable[str] = (),
    may_die: Iterable[int] = (),
    abandon: Iterable[int] = (),
    places: Sequence[Namespaces] | None = None,
    store_place: Namespaces | None = None,
) -> list[Any]:
    """Like `run_ranks`. The `ranks` marker takes these keywords too; they are not public.

    store: "agent" is a process of its own, as under torchrun, whose pid the ranks find in
        COMMCHECK_TEST_STORE_PID. With "rank0" that rank hosts it. "file" is a FileStore.
    init: if false, `fn` calls `init_process_group` itself, with the address in
        COMMCHECK_TEST_INIT_METHOD. The TCP stores also work with "env://".
    group_timeout: the process group's time-out; torch's default if None.
    timings: values for fields of `_base.timings` in the ranks, such as {"stragglers": 0.2}.
    preload: modules that the server imports before it forks. They stay loaded for later runs.
    may_die: ranks that may die or stay stopped. The result of one that does is a `Lost`.
    abandon: the same, and these are killed once the others have ended, so they may also hang.
    places: the namespaces of each rank. See tests/netns.py.
    store_place: those of the agent's store; rank 0's if None.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be a function that takes the rank, not {fn!r}")
    if not isinstance(backend, str):
        raise TypeError(f'backend must be a name such as "gloo" or "nccl", not {backend!r}')
    require_int("world_size", world_size, 1, _MAX_RANKS)
    require_int("hosts", hosts, 1, world_size)
    faults = _checked_faults(faults, world_size)
    may_die = frozenset(may_die) | {f.rank for f in faults if isinstance(f, DeadRank)}
    abandon = frozenset(abandon)
    for rank in may_die | abandon:
        require_int("a rank that may die", rank, 0, world_size - 1)
    if store not in get_args(StoreKind):
        raise ValueError(f"store must be one of {get_args(StoreKind)}, not {store!r}")
    if places is not None and len(places) != world_size:
        raise ValueError(f"places must have one entry for each of the {world_size} ranks")
    seconds = _seconds("timeout", timeout)
    gpus = _assign_gpus(world_size) if "nccl" in backend.lower() else None
    try:
        function = pack(fn)
    except Exception as error:
        raise TypeError(f"the function cannot be sent to the ranks: {error}") from error
    job = RunRequest(
        function=function,
        environments=_environments(world_size, hosts, places, gpus),
        cwd=os.getcwd(),
        sys_path=list(sys.path),
        argv=list(sys.argv),
        backend=backend,
        gpus=gpus,
        timeout=seconds,
        faults=faults,
        store=store,
        init=init,
        group_timeout=None if group_timeout is None else _seconds("group_timeout", group_timeout),
        timings=dict(timings or {}),
        preload=(*(["pytest"] if "pytest" in sys.modules else []), *preload, *_learned),
        may_die=may_die,
        abandon=abandon,
        places=tuple(places) if places else None,
        store_place=store_place or (places[0] if places else None),
    )
    report = _client.run(job)
    if outcome := report.ranks[0].outcome:
        _learned.update(dict.fromkeys(outcome.imported))
    return conclude(
        report, [r for r, state in enumerate(report.ranks) if has_failed(job, r, state)]
    )


def _seconds(name: str, value: float | timedelta) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not isinstance(seconds, int | float):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    if not seconds > 0:
        raise ValueError(f"{name} must be positive, not {value!r}")
    return seconds


def _checked_faults(faults: Iterable[Fault], world_size: int) -> tuple[Fault, ...]:
    faults = (faults,) if isinstance(faults, Fault) else tuple(faults)
    for fault in faults:
        if not isinstance(fault, Fault):
            raise TypeError(f"faults must be LateRank, DeadRank or FlippedBit objects: {fault!r}")
        require_int(f"the rank of {fault}", fault.rank, 0, world_size - 1)
    return faults


def _assign_gpus(world_size: int) -> list[int]:
    __tracebackhide__ = True
    import torch

    count = torch.cuda.device_count()
    needed = 1 if os.environ.get("COMMCHECK_TEST_SHARE_GPU") == "1" else world_size
    if count < needed:
        skip(f"needs {needed} GPU(s) for NCCL, found {count}")
    if not torch.distributed.is_nccl_available():
        skip("this build of torch has no NCCL")
    return [rank % needed for rank in range(world_size)]


def _environments(
    world_size: int, hosts: int, places: Sequence[Namespaces] | None, gpus: list[int] | None
) -> list[dict[str, str]]:
    blocks = [rank * hosts // world_size for rank in range(world_size)]
    nodes = [list(dict.fromkeys(places)).index(place) for place in places] if places else blocks
    environments = []
    for rank, node in enumerate(nodes):
        interface = places[rank].interface if places else "lo"
        own = {
            "RANK": rank,
            "WORLD_SIZE": world_size,
            "LOCAL_RANK": nodes[:rank].count(node),
            "LOCAL_WORLD_SIZE": nodes.count(node),
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": max(nodes) + 1,
            "GLOO_SOCKET_IFNAME": interface,
            "NCCL_SOCKET_IFNAME": interface,
        }
        if hosts > 1:
            own["COMMCHECK_HOST_ID"] = f"host-{blocks[rank]}"
        if gpus and len(set(gpus)) < world_size:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            own["NCCL_HOSTID"] = f"commcheck-rank-{rank}"
        environments.append(
            {"OMP_NUM_THREADS": "1", **os.environ, **{k: str(v) for k, v in own.items()}}
        )
    return environments
