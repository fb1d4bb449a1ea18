"""Which GPU is this rank's, when no array says so."""

from typing import Any

import torch
import torch.distributed as dist

from commcheck import _torch
from commcheck._base import launcher
from commcheck._torch import cuda


def own_gpu(group: Any) -> int:
    """Call it on the user's thread, since the current device is a thread's own."""
    for each in (group, _torch.default_group()):
        if (bound := getattr(each, "bound_device_id", None)) is not None and bound.type == "cuda":
            return int(bound.index)
    if current := torch.cuda.current_device():
        return current
    # GPU 0 is also current where nobody chose it, so it takes more evidence.
    candidates = cuda.devices_in_use() or range(torch.cuda.device_count())
    for claim in launcher.claims():
        if claim.local_rank is not None:
            if claim.local_rank in candidates:
                return claim.local_rank
            break
    guess = dist.get_rank() % torch.cuda.device_count()  # as torch's barrier does
    return guess if guess in candidates else candidates[-1]
