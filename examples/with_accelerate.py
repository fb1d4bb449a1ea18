"""Checked calls beside Accelerate, whose loaders deal out whole batches."""

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import commcheck

accelerator = Accelerator(cpu=True)
samples = commcheck.run_once(lambda: torch.randn(11, 4))
model, loader = accelerator.prepare(torch.nn.Linear(4, 1), DataLoader(samples, batch_size=2))
commcheck.assert_same(model)

with torch.no_grad():
    part = [output for batch in loader for output in model(batch)]
results = commcheck.collect_results(part, loader)

if results is not None:
    expected = accelerator.unwrap_model(model)(samples)
    in_order = torch.allclose(torch.stack(results), expected, atol=1e-6)
    print(f"{len(results)} results, in order: {in_order}")
accelerator.end_training()
