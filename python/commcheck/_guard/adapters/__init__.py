"""All that the guard knows of each framework. None of them is imported for it."""

from commcheck._guard.adapters import ddp, fsdp, lightning, torchmetrics

ADAPTERS = [ddp.ADAPTER, fsdp.ADAPTER, *lightning.ADAPTERS, torchmetrics.ADAPTER]

__all__ = ["ADAPTERS", "ddp"]
