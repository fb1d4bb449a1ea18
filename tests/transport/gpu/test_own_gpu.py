"""Which GPU stages CPU data on a group that has only NCCL."""

import os
from types import SimpleNamespace

import pytest
import torch

from commcheck import safe_broadcast
from commcheck._torch import cuda
from commcheck._transport.gpu.own_gpu import own_gpu
from settings import CPU_OVER_NCCL, on, with_stand_ins

CASES = {
    "bound to the group": ({"bound": 5, "current": 2, "local_rank": 3}, 5),
    "bound to GPU 0": ({"bound": 0, "current": 2}, 0),
    "chosen with set_device": ({"current": 2, "in_use": [0, 2], "local_rank": 3}, 2),
    "GPU 0 chosen with set_device": ({"in_use": [0], "local_rank": 3}, 0),
    "only tensors say": ({"in_use": [6], "local_rank": 3}, 6),
    "GPU 0 touched by accident": ({"in_use": [0, 3], "local_rank": 3}, 3),
    "only the launcher says": ({"local_rank": 3, "rank": 9}, 3),
    "one visible GPU a rank": ({"count": 1, "local_rank": 3, "rank": 3}, 0),
    "nobody says": ({"rank": 13}, 5),
    "GPU 0 touched, and no launcher": ({"in_use": [0, 4], "rank": 1}, 4),
}


@pytest.mark.parametrize(("facts", "expected"), CASES.values(), ids=CASES)
def test_the_choice(monkeypatch, facts, expected):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: facts.get("current", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: facts.get("count", 8))
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: facts.get("rank", 0))
    monkeypatch.setattr(cuda, "devices_in_use", lambda: facts.get("in_use", []))
    for name in os.environ:
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "LOCAL_RANK")):
            monkeypatch.delenv(name)
    if "local_rank" in facts:
        monkeypatch.setenv("LOCAL_RANK", str(facts["local_rank"]))
    bound = torch.device("cuda", facts["bound"]) if "bound" in facts else None
    assert own_gpu(SimpleNamespace(bound_device_id=bound)) == expected


@on(*with_stand_ins(CPU_OVER_NCCL))
def test_staging_uses_no_other_gpu(rank, setting):
    assert safe_broadcast(torch.full((100_000,), rank), 1).unique().tolist() == [1]
    assert cuda.devices_in_use() == [torch.cuda.current_device()]
