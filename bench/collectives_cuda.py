"""Checked collectives on CUDA tensors against plain NCCL, in the same processes and the same run.

    python bench/collectives_cuda.py                    a rank for each GPU; two if there is one
    torchrun --nnodes 2 ... bench/collectives_cuda.py   across hosts

Every call is followed by a wait for the GPU, which a checked call implies. The root alternates,
contenders take turns in batches, and each figure is the median batch on the slowest rank.
"""

import os
import statistics
import time
from collections.abc import Callable
from importlib import import_module

import torch
import torch.distributed as dist

from commcheck import (
    safe_all_gather,
    safe_all_reduce,
    safe_all_to_all,
    safe_barrier,
    safe_broadcast,
    safe_gather,
    safe_reduce_scatter,
    safe_scatter,
)
from commcheck.testing import run_ranks

SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20, "256 MiB": 256 << 20}
BATCHES, CALLS = 7, 8

Work = Callable[[int], object]  # takes the root


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def seconds_a_call(work: Work) -> float:
    safe_barrier()
    start = time.perf_counter()
    for turn in range(CALLS):
        work(turn % dist.get_world_size())
        torch.cuda.synchronize()
    return max(safe_all_gather(torch.tensor((time.perf_counter() - start) / CALLS))).item()


def compare(name: str, checked: Work, plain: Work) -> None:
    batches = [(seconds_a_call(checked), seconds_a_call(plain)) for _ in range(1 + BATCHES)]
    ours, theirs = map(statistics.median, zip(*batches[1:], strict=True))  # The first warms up.
    say(f"{name:<26}{ours * 1e6:>14.1f}{theirs * 1e6:>14.1f}{ours / theirs:>8.2f}x")


def compare_at(label: str, size: int) -> None:
    """`size` is that of the largest buffer, as in nccl-tests: for a gather, all parts together."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = torch.full((size,), rank, dtype=torch.uint8, device="cuda")
    part = data[: size // ranks].clone()
    slots = [torch.empty(len(part), dtype=torch.uint8, device="cuda") for _ in range(ranks)]
    compare(
        f"broadcast, {label}",
        lambda root: safe_broadcast(data, root),
        lambda root: dist.broadcast(data, root),
    )
    compare(
        f"gather, {label}",
        lambda root: safe_gather(part, root),
        lambda root: dist.gather(part, slots if root == rank else None, root),
    )
    compare(
        f"all_gather, {label}",
        lambda root: safe_all_gather(part),
        lambda root: dist.all_gather(slots, part),
    )
    parts = [part] * ranks
    compare(
        f"scatter, {label}",
        lambda root: safe_scatter(parts, root),
        lambda root: dist.scatter(slots[0], parts if root == rank else None, root),
    )
    compare(
        f"all_to_all, {label}",
        lambda root: safe_all_to_all(parts),
        lambda root: dist.all_to_all(slots, parts),
    )
    floats = torch.zeros(size // 4 // ranks * ranks, device="cuda")
    own = torch.zeros(len(floats) // ranks, device="cuda")
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    compare(
        f"all_reduce, {label}",
        lambda root: safe_all_reduce(floats),
        lambda root: dist.all_reduce(floats),
    )
    compare(
        f"reduce_scatter, {label}",
        lambda root: safe_reduce_scatter(floats),
        lambda root: reduce_scatter(own, floats),
    )


def run(rank: int) -> None:
    import_module("commcheck._native_cuda")  # Never time the host path by mistake.
    say(f"{dist.get_world_size()} ranks, {torch.cuda.get_device_name()}, torch {torch.__version__}")
    if "NCCL_HOSTID" in os.environ:
        say("The ranks share one GPU and talk over sockets: this says little about real links.")
    say(f"{'':<26}{'commcheck us':>14}{'NCCL us':>14}{'ratio':>9}")
    for label, size in SIZES.items():
        compare_at(label, size)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl")
        run(dist.get_rank())
        dist.destroy_process_group()
        return
    if torch.cuda.device_count() == 1:
        os.environ["COMMCHECK_TEST_SHARE_GPU"] = "1"
    run_ranks(run, max(2, torch.cuda.device_count()), backend="nccl", timeout=1200)


if __name__ == "__main__":
    main()
