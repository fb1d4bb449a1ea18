"""Short training runs in the frameworks, on a process group that exists already."""

import torch
from torch.utils.data import DataLoader

from guard.intercept.healthy import network, weights


def batches():
    return DataLoader(torch.randn(24, 4, generator=torch.Generator().manual_seed(1)), batch_size=4)


def lightning(rank, size, directory, names=("loss",)):
    import lightning
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()

        def training_step(self, batch):
            loss = self.model(batch).square().mean()
            for name in names:
                self.log(name, loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=1,
        num_nodes=size,
        strategy="ddp",
        plugins=[TorchElasticEnvironment()],
        max_epochs=2,
        default_root_dir=directory,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(task := Task(), batches())
    return weights(task)


def accelerate(rank, size):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, batches())
    assert accelerator.num_processes == size
    outputs = []
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward((output := model(batch)).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(accelerator.gather_for_metrics(output.detach()))
    accelerator.wait_for_everyone()
    return weights(model) + outputs


def mmengine(rank, size, directory):
    from mmengine import dist
    from mmengine.model import BaseModel, MMDistributedDataParallel
    from mmengine.optim import OptimWrapper

    class Task(BaseModel):
        def __init__(self):
            super().__init__()
            self.model = network()

        def forward(self, inputs, mode):
            return {"loss": self.model(inputs).square().mean()}

    model = MMDistributedDataParallel(module=Task())
    optimizer = OptimWrapper(torch.optim.SGD(model.parameters(), lr=0.1))
    losses = [model.train_step({"inputs": torch.randn(8, 4)}, optimizer) for _ in range(3)]
    dist.all_reduce_dict(last := {"loss": losses[-1]["loss"].detach()})
    dist.sync_random_seed()
    collected = dist.collect_results([rank], size, tmpdir=str(directory))
    return [*weights(model), last["loss"], collected]


ALL = [lightning, accelerate, mmengine]
