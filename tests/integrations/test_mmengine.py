import inspect
import os
import runpy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commcheck as cc
from commcheck.integrations.mmengine import install

EXAMPLE = Path(__file__).parents[2] / "examples" / "with_mmengine.py"

# install() cannot be undone, so mmengine is only ever imported on ranks.
on_two_ranks = pytest.mark.ranks(2, timeout=120, preload=["torch._dynamo"])


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def healthy_results(calls, rank, ranks):
    collect, on_cpu, on_gpu, broadcast, seed = calls
    np.random.seed(rank)
    part, box = [(rank + ranks * turn) % 5 for turn in range(3)], [rank, {"from": rank}]
    return [
        [str(inspect.signature(call)) for call in calls],
        collect(part, 5),
        collect(results=part, size=5, device="gpu"),
        on_cpu(result_part=part[:1], size=2),
        on_gpu(part, 5),
        (broadcast(box, src=ranks - 1), box),
        (seed(), np.random.random()),
    ]


def imported_by_name():
    import mmengine.dist as d

    return (
        *(d.collect_results, d.collect_results_cpu, d.collect_results_gpu),
        *(d.broadcast_object_list, d.sync_random_seed),
    )


@on_two_ranks
def test_healthy_results_stay_and_faults_are_named(rank, tmp_path):
    calls = imported_by_name()
    expected = healthy_results(calls, rank, 2)
    install()
    install()
    assert healthy_results(calls, rank, 2) == expected

    collect, _, _, broadcast, seed = calls
    (tmp_path / "precious").touch()
    got = collect([None, rank], 4, tmpdir=str(tmp_path))
    assert got == (None if rank else [None, None, 0, 1])
    assert (tmp_path / "precious").exists()
    with pytest.raises(cc.MismatchError, match="missing on rank 1"):
        collect([0] * (2 - rank), 4)
    for counts, size, blamed in [((4, 4), 4, (0, 1)), ((3, 2), 4, (0,)), ((4, 4), 5, (0, 1))]:
        with pytest.raises(cc.MismatchError, match="more results than the sampler's") as caught:
            collect([0] * counts[rank], size)
        assert caught.value.ranks == blamed
    with pytest.raises(cc.MismatchError, match="size differs on rank 1"):
        collect([0], 1 + rank)
    with pytest.raises(cc.MismatchError, match=r"sync_random_seed.* at test_mmengine\.py"):
        seed() if rank else broadcast([0])
    with pytest.raises(cc.MismatchError, match="shape"):
        broadcast([None] * (1 + rank))
    with pytest.raises(NotImplementedError):
        collect([0], 2, "tpu")

    alone, box = dist.new_group([0]), [rank]
    broadcast(box, group=alone)
    assert box == [rank]


@pytest.mark.ranks(2, init=False, timeout=120, preload=["torch._dynamo"])
def test_without_a_process_group_even_under_a_launcher(rank):
    if rank == 0:
        expected = healthy_results(imported_by_name(), 0, 1)
        install()
        assert healthy_results(imported_by_name(), 0, 1) == expected
        with pytest.raises(cc.MismatchError, match="3 results, for a share of 2"):
            imported_by_name()[0]([0, 1, 2], 2)


@pytest.mark.skipif(not find_spec("cv2"), reason="mmengine.runner needs opencv-python-headless")
@on_two_ranks
def test_a_runner_gives_the_same_metrics(rank, tmp_path):
    example = runpy.run_path(str(EXAMPLE))

    class PerBatch(example["MeanError"]):
        def process(self, data_batch, data_samples):
            self.results.append(sum(data_samples))

    def train():
        np.random.seed(rank)
        metric = PerBatch()
        for _ in range(2):
            metric.process(None, [rank, 1])
        return example["train"](str(tmp_path)), metric.evaluate(8)

    expected = train()
    install()
    assert train() == expected
    assert [metrics["val/samples"] for metrics in expected] == [11, 4]


@on_two_ranks
def test_a_rank_that_is_still_in_its_forward_pass_is_shown_there(rank):
    from mmengine.dist import collect_results

    install()
    os.environ["COMMCHECK_TIMEOUT"] = "2"
    layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.BatchNorm1d(16))
    model = torch.nn.parallel.DistributedDataParallel(layers)
    model(torch.randn(8, 4)).sum().backward()
    model.eval()
    if rank == 0:
        with pytest.raises(RuntimeError):  # when rank 1 has gone
            model(torch.randn(1, 4))  # broadcasts the BatchNorm statistics
        return
    with pytest.raises(cc.MissingRankError, match=r"(?s)rank 0 .*now in.* forward") as caught:
        collect_results([0.0], 2)
    assert caught.value.ranks == (0,)
