"""Checked reductions, scatter and all-to-all against Gloo's and mpi4py's, in the same run.

    python bench/reductions.py [--ranks 2 4 8] [--only REGEX]

The method is that of collectives.py. `--only kernel` times the additions alone, without ranks.
"""

import argparse
import os
import timeit

from collectives import MIB, Ranks, run_as_ranks

SIZES = {"1 KiB": 1024, "1 MiB": MIB, "64 MiB": 64 * MIB}


def all_reduce(ranks: Ranks, name: str, size: int) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    from commcheck import safe_all_reduce

    data = torch.zeros(size // 4)  # Other values would overflow, and take the same time.
    array, mpi, apart = data.numpy(), ranks.mpi, ranks.apart
    ranks.compare(
        f"all_reduce, {name}, one host",
        lambda _: safe_all_reduce(data),
        gloo=lambda _: dist.all_reduce(data),
        mpi4py=lambda _: mpi.Allreduce(MPI.IN_PLACE, array),
    )
    ranks.compare(
        f"all_reduce, {name}, {ranks.two_hosts}",
        lambda _: safe_all_reduce(data, group=apart),
        gloo=lambda _: dist.all_reduce(data),
    )


def metrics(ranks: Ranks) -> None:
    import torch
    import torch.distributed as dist

    from commcheck import safe_all_reduce

    loss = torch.tensor(0.25)

    def stacked(_: int) -> None:
        dist.all_reduce(torch.stack([loss, torch.tensor(17.0), torch.tensor(32.0)]))

    ranks.compare(
        "mapping of three metrics",
        lambda _: safe_all_reduce({"loss": loss, "correct": 17, "seen": 32}),
        gloo=stacked,
    )


def by_parts(ranks: Ranks, name: str, size: int) -> None:
    """The peers fill buffers that are reused, while the checked calls pay for new ones."""
    import torch
    import torch.distributed as dist

    from commcheck import safe_all_to_all, safe_reduce_scatter, safe_scatter

    whole, received = torch.ones(size // 4), torch.zeros(size // 4)
    parts, part = list(whole.chunk(ranks.size)), received.chunk(ranks.size)[0]
    source, into_whole, into_part = whole.numpy(), received.numpy(), part.numpy()
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    ranks.compare(
        f"reduce_scatter, {name}",
        lambda _: safe_reduce_scatter(whole),
        gloo=lambda _: reduce_scatter(part, whole),
        mpi4py=lambda _: ranks.mpi.Reduce_scatter_block(source, into_part),
    )
    ranks.compare(
        f"scatter, {name}",
        lambda root: safe_scatter(parts, root),
        gloo=lambda root: dist.scatter(part, parts if root == ranks.rank else None, root),
        mpi4py=lambda root: ranks.mpi.Scatter(source, into_part, root),
    )
    ranks.compare(
        f"all_to_all, {name}",
        lambda _: safe_all_to_all(parts),
        gloo=lambda _: dist.all_to_all_single(received, whole),
        mpi4py=lambda _: ranks.mpi.Alltoall(source, into_whole),
    )


def kernels() -> None:
    """Two operands that are in the cache, in GB of result a second."""
    import numpy as np

    from commcheck._native import crc32c, reduce

    a, b, out = np.zeros((3, 1 << 15), np.float32)

    def rate(work: object) -> str:
        return f"{a.nbytes * 100 / min(timeit.repeat(work, number=100, repeat=15)) / 1e9:6.1f} GB/s"

    def separately() -> object:
        return crc32c.extend(b), np.add(a, b, out)

    alone, with_checksums = rate(lambda: np.add(a, b, out)), rate(separately)
    print(f"{'kernel, NumPy, float32':<42}{alone}   with an operand's CRC{with_checksums}")
    for variant in reduce.variants():
        reduce.use_variant(variant)
        for dtype in ("float32", "bfloat16", "float16"):
            alone, with_checksums = (
                rate(lambda: reduce.fold(dtype, "sum", out, [a, b], checked))  # noqa: B023
                for checked in ((), (1,))
            )
            name = f"kernel, {variant}, {dtype}"
            print(f"{name:<42}{alone}   with an operand's CRC{with_checksums}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="*", default=[2, 4, 8], choices=[2, 4, 8, 16])
    parser.add_argument("--only", default="", help="run the rows whose name matches")
    parser.add_argument("--batches", type=int, default=9, help="for each row and contender")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"  # torch would ask DNS about each store connection
    if not options.as_rank:
        if options.only in ("", "kernel"):
            kernels()
        for size in options.ranks if options.only != "kernel" else ():
            run_as_ranks(size)
        return
    import torch.distributed as dist

    ranks = Ranks(options.only, options.batches)
    ranks.say(f"{ranks.size} ranks, float32")
    for name, size in SIZES.items():
        all_reduce(ranks, name, size)
    metrics(ranks)
    for name, size in SIZES.items():
        by_parts(ranks, name, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
