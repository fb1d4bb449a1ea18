"""Time to collect detection-like results: commcheck against mmengine's two ways, on Gloo."""

import argparse
import functools
import gc
import os
import tempfile
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

import commcheck
from commcheck.testing import run_ranks


def detection(index, convert):
    boxes = 1 + index % 20
    return {
        "img_id": index,
        "ori_shape": (480, 640),
        "bboxes": convert(np.full((boxes, 4), index, np.float32)),
        "scores": convert(np.full(boxes, 0.5, np.float32)),
        "labels": convert(np.arange(boxes)),
    }


def compare(rank, options):
    from mmengine.dist import collect_results_cpu, collect_results_gpu

    sampler = DistributedSampler(range(options.size), shuffle=False)
    ways = {
        "commcheck": lambda part, size: commcheck.collect_results(part, sampler),
        "mmengine, files": collect_results_cpu,
        "mmengine, all_gather_object": collect_results_gpu,
    }
    convert = torch.tensor if options.tensors else np.asarray
    part = [detection(index, convert) for index in sampler]
    commcheck.safe_barrier()
    seconds = {name: [] for name in ways}
    for _ in range(options.runs):
        for name, collect in ways.items():
            gc.collect()
            dist.barrier()
            start = time.perf_counter()
            results = collect(part, options.size)
            seconds[name].append(time.perf_counter() - start)
            assert rank or [result["img_id"] for result in results] == list(range(options.size))
            del results
    return {name: np.median(times) for name, times in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--size", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--tensors", action="store_true", help="in place of NumPy arrays")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)  # mmengine writes to the working directory
        times = run_ranks(functools.partial(compare, options=options), options.ranks, timeout=900)
    for name, seconds in times[0].items():
        print(f"{name:28} {seconds:6.2f} s {times[0]['commcheck'] / seconds:5.2f}x")


if __name__ == "__main__":
    main()
