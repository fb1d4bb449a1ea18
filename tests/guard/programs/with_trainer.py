"""With `--fault`, only rank 0 evaluates during training."""

import sys

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments


class Model(torch.nn.Linear):
    def forward(self, inputs, labels):
        return {"loss": (super().forward(inputs) - labels).square().mean()}


class Evaluates(TrainerCallback):
    def on_step_end(self, args, state, control, **others):
        if state.global_step == 2:
            control.should_evaluate = state.is_world_process_zero or "--fault" not in sys.argv


samples = [{"inputs": torch.ones(4), "labels": torch.ones(1)}] * 16
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    ddp_backend="gloo",
    max_steps=4,
    per_device_train_batch_size=2,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(
    Model(4, 1), arguments, train_dataset=samples, eval_dataset=samples, callbacks=[Evaluates()]
)
assert trainer.args.world_size == 2
trainer.train()
