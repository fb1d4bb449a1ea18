"""Gloo under another name. As on NCCL, the guard cannot see a call end there."""

import torch.distributed as dist


def group_on_unknown_backend(ranks=None):
    dist.Backend.register_backend("unknown", dist.ProcessGroupGloo, devices=["cpu"])
    return dist.new_group(ranks, backend="unknown")
