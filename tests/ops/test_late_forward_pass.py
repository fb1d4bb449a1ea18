"""The failure behind the project: a name is broadcast while one rank is still in a forward pass."""

import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import commcheck
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict


def evaluate(rank):
    commcheck.watch()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)))
    model(torch.randn(8, 4)).sum().backward()
    model.eval()
    model(torch.randn(1, 4))
    dist.barrier()
    if rank == 0:
        with pytest.raises(RuntimeError, match="peer"):  # once the others have left
            model(torch.randn(1, 4))  # one batch more: it blocks, broadcasting BatchNorm's buffers
        return None
    return attempt(commcheck.safe_broadcast_str, None, tag="tmpdir", timeout=2)


@pytest.mark.parametrize("hosts", [1, 3])
def test_the_waiting_ranks_name_the_late_one_and_decode_nothing(hosts):
    results = launch(evaluate, 3, hosts=hosts, abandon=[0], preload=["torch._dynamo"])
    text = one_verdict(results, commcheck.MissingRankError, [0])
    assert re.match(
        r'safe_broadcast_str \(call 1, tag "tmpdir"\) waited [\d.]+ s for rank 0\n', text
    )
    assert "ranks 1-2  waiting at verdicts.py:" in text
    assert " evaluate > " in text and " forward > " in text and "_broadcast_coalesced" in text
