"""Evaluation on five samples, which DistributedSampler pads to a multiple of the ranks."""

import torch.distributed as dist
from torch.utils.data import DistributedSampler

import commcheck


def before(part, sampler):
    # The padding is counted, and the order is not the data set's.
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, part)
    return [result for part in parts for result in part]


def after(part, sampler):
    return commcheck.collect_results(part, sampler)


dist.init_process_group("gloo")
dataset = [10, 20, 30, 40, 50]
sampler = DistributedSampler(dataset, shuffle=False)
part = [dataset[index] for index in sampler]
for collect in (before, after):
    results = collect(part, sampler)
    if dist.get_rank() == 0:
        print(f"{collect.__name__}: {results}, mean {sum(results) / len(results):.1f}")
dist.destroy_process_group()
