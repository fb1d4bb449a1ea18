"""With `--fault`, rank 1 has one batch fewer."""

import os
import sys

import torch
import torch.distributed as dist

if "SLURM_PROCID" in os.environ:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
for _ in range(4 - ("--fault" in sys.argv and dist.get_rank() == 1)):
    model(torch.ones(4)).sum().backward()
dist.barrier()
dist.destroy_process_group()
