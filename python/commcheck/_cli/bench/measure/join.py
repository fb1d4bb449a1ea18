"""Finds out who takes part, gives each rank its device, and starts the process group."""

import os
import platform
import zlib
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from commcheck import _torch
from commcheck._base import (
    __version__,
    host_id,
    name_ranks,
    name_some,
    nccl_file_settings,
    nccl_shares_gpus,
    ranks_by_value,
)
from commcheck._cli.bench.findings import ERROR, USAGE, Abort
from commcheck._cli.bench.measure import memory
from commcheck._cli.bench.measure.coordinator import NEVER, Coordinator
from commcheck._cli.bench.options import BenchOptions, Workload
from commcheck._cli.bench.placement import Placement
from commcheck._cli.bench.plan import BenchPlan
from commcheck._cli.bench.results import Member
from commcheck._cli.host import host_name, network_id, tell_apart


class GpuUse(NamedTuple):
    """One rank's."""

    uuid: str
    nccl_host: str
    may_share: bool
    free_bytes: int


@dataclass(frozen=True)
class BenchGroup:
    rank: int
    size: int
    device: torch.device
    members: list[Member]
    """Filled on rank 0 only."""
    gpu_room: int = 0
    """The bytes that were free for the rank with the fewest."""

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def barrier(self) -> None:
        dist.barrier(device_ids=[self.device.index] if self.on_gpu else None)
        self.synchronize()


def usable_gpus(workload: Workload) -> int:
    if workload.backend == "gloo":
        return 0
    gpus = torch.cuda.device_count() if dist.is_nccl_available() else 0
    if workload.backend == "nccl" and not gpus:
        raise Abort(USAGE, f"--backend nccl: torch finds no GPU, or no NCCL, on {host_name()}")
    return gpus


def join(
    options: BenchOptions,
    plan: BenchPlan,
    placement: Placement,
    coordinator: Coordinator,
    store: dist.Store,
) -> BenchGroup:
    workload = options.workload
    gpus = usable_gpus(workload)
    arrival = {
        "name": host_name(),
        "identity": host_id() or network_id(),
        "gpus": gpus,
        "workload": zlib.crc32(repr(workload).encode()),
    }
    hosts: list[str] = coordinator.consult(arrival, _name_hosts)
    host = hosts[placement.rank]
    if gpus:
        device = torch.device("cuda", choose_gpu(options.first_gpu, placement, hosts, gpus))
        torch.cuda.set_device(device)
        gpu = torch.cuda.get_device_properties(device)
        own = Member(
            placement.rank, host, os.getpid(), str(device), gpu.name, _torch.cuda.bus_id(gpu)
        )
        settings = nccl_file_settings() | os.environ
        use = GpuUse(
            _torch.cuda.uuid_of(device.index),
            settings.get("NCCL_HOSTID", ""),
            nccl_shares_gpus(settings, versions(on_gpu=True)["nccl"]),
            torch.cuda.mem_get_info(device)[0],
        )
        if workload.cta_policy is not None and "NCCL_CTA_POLICY" not in settings:
            os.environ["NCCL_CTA_POLICY"] = str(workload.cta_policy)
    else:
        device, use = torch.device("cpu"), None
        own = Member(placement.rank, host, os.getpid(), str(device), platform.machine())
        memory.require_host_room(plan, hosts.count(host), host)

    members: list[Member] = []

    def admit(entries: list[Any]) -> int:
        members.extend(Member(**member) for member, _ in entries)
        return divide_gpus(plan, members, [GpuUse(*use) for _, use in entries]) if gpus else 0

    gpu_room = coordinator.consult((asdict(own), use), admit)
    # At a peer's death, torch's watchdog would abort the survivors, before they can name it.
    _torch.init_unwatched(device, store, placement.rank, placement.size, NEVER)
    group = BenchGroup(placement.rank, placement.size, device, members, gpu_room)
    group.barrier()
    return group


def choose_gpu(first: int | None, placement: Placement, hosts: list[str], gpus: int) -> int:
    host = hosts[placement.rank]
    if first is None:
        if (local_rank := placement.local_rank) is None:
            local_rank = hosts[: placement.rank].count(host)
        return local_rank % gpus  # srun may show each task one GPU
    if (index := first + placement.offset) >= gpus:
        message = f"NCCL_TESTS_DEVICE={first} asks for GPU {index}, but {host} shows {gpus}"
        raise Abort(USAGE, message, [placement.rank])
    return index


def divide_gpus(plan: BenchPlan, members: list[Member], uses: list[GpuUse]) -> int:
    """The least memory that a rank has to itself. Refuses what NCCL would, or what cannot fit."""
    if not all(use.may_share for use in uses):  # each rank's NCCL looks at all ranks
        devices = {rank: (use.uuid, use.nccl_host) for rank, use in enumerate(uses)}
        for ranks in ranks_by_value(devices).values():
            if len(ranks) > 1:
                message = (
                    f"{name_ranks(ranks)} share a GPU; start one rank a GPU, use --backend gloo, "
                    "or with NCCL 2.30 or later set NCCL_MULTI_RANK_GPU_ENABLE=1 on every rank"
                )
                raise Abort(USAGE, message, ranks)
    sharers = Counter(use.uuid for use in uses)
    for member, use in zip(members, uses, strict=True):
        where = f"{member.host}'s {member.device}"
        memory.require_room(plan, use.free_bytes, sharers[use.uuid], where)
    return min(use.free_bytes // sharers[use.uuid] for use in uses)


def versions(on_gpu: bool) -> dict[str, str]:
    found = {
        "commcheck": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }
    if on_gpu:
        found["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found


def _name_hosts(arrivals: list[Any]) -> list[str]:
    """Each rank's host, numbered where hosts share a name."""
    usual = Counter(arrival["workload"] for arrival in arrivals).most_common(1)[0][0]
    if odd := [rank for rank, arrival in enumerate(arrivals) if arrival["workload"] != usual]:
        raise Abort(USAGE, f"{name_ranks(odd)} got other options than the rest", odd)
    without = [rank for rank, arrival in enumerate(arrivals) if not arrival["gpus"]]
    if 0 < len(without) < len(arrivals):
        hosts = name_some((arrivals[rank]["name"] for rank in without), 8)
        raise Abort(ERROR, f"{name_ranks(without)} on {hosts} found no GPU; the rest did", without)
    names: dict[str, str] = {}
    for arrival in arrivals:
        names.setdefault(arrival["identity"], arrival["name"])
    return tell_apart([(names[own["identity"]], own["identity"]) for own in arrivals])
