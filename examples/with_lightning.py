"""Checked calls in Lightning's hooks. They use the process group that the Trainer creates."""

import os

import lightning
import torch
from torch.utils.data import DataLoader

import commcheck

TRAIN, VALIDATE = torch.linspace(-1, 1, 128).view(32, 4), torch.linspace(-1, 1, 44).view(11, 4)


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 1)
        self.errors = []

    def forward(self, x):
        return (self.linear(x)[:, 0] - x.sum(1)) ** 2

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def training_step(self, batch):
        return self(batch).mean()

    def on_train_epoch_end(self):
        commcheck.assert_same(self)

    def validation_step(self, batch):
        self.errors += self(batch).tolist()

    def on_validation_epoch_end(self):
        # The sanity check stops after two batches, so most results would be missing.
        if not self.trainer.sanity_checking:
            errors = commcheck.collect_results(self.errors, self.trainer.val_dataloaders)
            if errors is not None:
                print(f"{len(errors)} samples, error {sum(errors) / len(errors):.3f}")
        self.errors.clear()


commcheck.watch()
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 2)),
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Regressor(), DataLoader(TRAIN, batch_size=4), DataLoader(VALIDATE, batch_size=4))
