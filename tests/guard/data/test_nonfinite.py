"""NaN and infinity: the first rank and parameter are named, and a loss scaler is left in peace."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn


def train(rank, fault, scaler, steps=26):
    """Returns the number of steps that the scaler has skipped before the fault, in step 22."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    wrapped, skipped = nn.parallel.DistributedDataParallel(model), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        batch, is_faulty = torch.randn(8, 16) + rank, step >= 22 and rank == 1
        if is_faulty and fault == "input":
            batch[0, 0] = torch.nan
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            loss = wrapped(batch).float().square().mean()
        if is_faulty and fault == "gradient":  # The loss stays finite.
            loss = loss + (model[2].bias * 0).abs().sqrt().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norm, before = nn.utils.clip_grad_norm_(model.parameters(), 1.0), scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()
        skipped += step < 22 and scaler.get_scale() < before
        dist.all_reduce(norm)
        dist.all_reduce(torch.ones(1))
    return skipped


def run(job, *arguments, **scaler):
    def body(rank):
        return train(rank, arguments[0], torch.amp.GradScaler("cpu", **scaler), *arguments[1:])

    return job.run(body, data=True, preload=["torch._dynamo"])


def test_a_scaler_s_overflow_is_silent(job):
    assert min(run(job, None, init_scale=2.0**26)) > 3
    assert not job.complaints


@pytest.mark.parametrize(("fault", "steps"), [("input", 24), ("gradient", 48)])
def test_a_real_nan_is_named_after_a_scaler_s_overflow(job, fault, steps):
    assert min(run(job, fault, steps, init_scale=2.0**26)) > 3
    name = "2.bias" if fault == "gradient" else r"\d\.(weight|bias)"
    assert re.search(f"rank 1 feeds NaN into all_reduce .*, in {name}", job.complaints[0])
    assert "rank 0 feeds" not in job.log


def test_ranks_that_only_pass_a_nan_on_are_not_named(job):
    run(job, "gradient", enabled=False)
    assert re.search("rank 1 feeds NaN into all_reduce .*, in 2.bias", job.complaints[0])
    assert "rank 0 feeds" not in job.log


def test_infinity_does_not_use_up_the_warning_for_nan(job):
    def body(rank):
        for culprit, value in ((0, torch.inf), (0, 1.0), (1, torch.nan)):
            dist.all_reduce(torch.tensor([1.0, value if rank == culprit else 1.0]))

    job.run(body, data=True)
    assert sorted(re.findall(r"rank \d feeds \w+", " ".join(job.complaints))) == [
        "rank 0 feeds infinity",
        "rank 1 feeds NaN",
    ]
