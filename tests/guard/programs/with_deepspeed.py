"""With `--fault`, only rank 0 saves the checkpoint."""

import argparse
import os

import deepspeed
import torch

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--fault", action="store_true")
options = parser.parse_args()
assert options.local_rank == int(os.environ["LOCAL_RANK"])

deepspeed.init_distributed("gloo")
model = torch.nn.Linear(4, 4)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters()),
    config={"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}},
)
for step in range(4):
    engine.backward(engine(torch.ones(2, 4)).square().mean())
    engine.step()
    if step == 2 and (engine.global_rank == 0 or not options.fault):
        engine.save_checkpoint("checkpoint")
