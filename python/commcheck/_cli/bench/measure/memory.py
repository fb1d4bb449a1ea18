"""Refuses a plan that cannot fit, before anything is allocated."""

from pathlib import Path

import psutil

from commcheck._cli.bench.findings import USAGE, Abort
from commcheck._cli.bench.plan import BenchPlan
from commcheck._cli.numbers import format_size

# Send and receive buffers, the backend's or the checked call's own, and the comparison's mask.
_COPIES = 4
# A string is also encoded, pickled and decoded.
_STRING_COPIES = 8


def require_room(plan: BenchPlan, free_bytes: int, ranks_sharing: int, where: str) -> None:
    needs = [(_COPIES * plan.pair_bytes, plan.pair_bytes)]
    for case in plan.cases:
        copies = _STRING_COPIES if case.collective == "string" else _COPIES
        needs.append((copies * case.size_bytes, case.size_bytes))
    need, size = max(needs)
    if need * ranks_sharing > free_bytes:
        raise Abort(
            USAGE,
            f"a size of {format_size(size)} does not fit in memory: {ranks_sharing} x "
            f"{format_size(need)} is needed on {where}, and {format_size(free_bytes)} is free; "
            "lower -e",
        )


def calls_that_fit(size_bytes: int, room: int) -> int:
    """With two buffers each, in half the room: the backend allocates as it goes."""
    return max(1, (room // 2 // max(size_bytes, 1) - (_COPIES - 2)) // 2)


def require_host_room(plan: BenchPlan, ranks_sharing: int, host: str) -> None:
    # Slurm and Kubernetes confine a job with a control group, which psutil does not see.
    free = min([psutil.virtual_memory().available, *_control_group_limits()])
    require_room(plan, free, ranks_sharing, host)
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    if limit != psutil.RLIM_INFINITY:
        require_room(plan, max(limit - process.memory_info().vms, 0), 1, f"{host} under ulimit -v")


def _control_group_limits() -> list[int]:
    limits = []
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        for group in (Path(path), *Path(path).parents):
            file = Path(f"/sys/fs/cgroup/{controllers}{group}/{name}")
            if file.exists() and (limit := file.read_text().strip()).isdecimal():
                limits.append(int(limit))
    return limits
