"""With `--fault`, only rank 0 logs a metric that is synchronised as validation ends."""

import sys

import lightning
import torch
from torch.utils.data import DataLoader


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        return self.model(batch).square().mean()

    def validation_step(self, batch):
        if self.global_rank == 0 or "--fault" not in sys.argv:
            self.log("loss", self.model(batch).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_epochs=2,
    num_sanity_val_steps=0,
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
batches = DataLoader(torch.ones(16, 4), batch_size=4)
trainer.fit(Task(), batches, batches)
