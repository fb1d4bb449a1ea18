"""Real jobs. Their work is sleep, which a busy machine does not make uneven."""

import gc
import json
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import features
from commcheck._cli import report

STEP = 0.02


def work():
    time.sleep(STEP)


def dawdle():
    time.sleep(STEP / 5)


def until_named(job):
    """On a busy machine that takes longer. bench/stragglers.py counts the steps."""
    last = job.directory / "last-step"
    for step in range(1500):
        if dist.get_rank() == 0 and not last.is_symlink() and named(job):
            last.symlink_to(str(step + 10))  # atomic, and no rank is that far ahead
        if last.is_symlink() and step > int(last.readlink().name):
            return
        yield step


def train(model, extra, steps=None):
    for step in steps or range(50):
        work()
        extra(step)
        model(torch.ones(2, 4)).sum().backward()
    dist.destroy_process_group()


def named(job):
    return re.findall(r"warning: ranks? ([-\d, ]+) on .* stragglers?:", job.log)


@pytest.mark.parametrize("hook", [False, True], ids=["two hosts", "a communication hook"])
def test_a_rank_that_is_a_fifth_slower_is_named_once_with_its_line(job, hook):
    def run(rank):
        layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model = DistributedDataParallel(layers)  # waits in C++ for its buffers
        if hook:
            model.register_comm_hook(None, allreduce_hook)
        train(model, lambda _: rank == 1 and dawdle(), until_named(job))

    job.run(run, 2, hosts=1 if hook else 2)
    assert named(job) == ["1"]
    assert re.search(r"% of the job's time, at test_naming.py:\d+ \(dawdle\)", job.log)


def test_the_report_shows_the_lateness_of_every_rank(job, tmp_path, monkeypatch, capsys):
    def run(rank):
        train(
            DistributedDataParallel(torch.nn.Linear(4, 4)),
            lambda _: rank == 2 and work(),
            until_named(job),
        )

    monkeypatch.setenv("COMMCHECK_DIR", folder := str(tmp_path / "reports"))
    job.run(run, 3)
    capsys.readouterr()
    assert report.main([folder, "--json", "--html", str(page := tmp_path / "job.html")]) == 1
    content = json.loads(capsys.readouterr().out)
    assert [(each["kind"], each["ranks"]) for each in content["findings"]] == [("straggler", [2])]
    late = [each["lateness"]["seconds"] for each in content["ranks"]]
    assert late[2] > STEP / 2 > max(late[:2])
    assert "is a straggler" in page.read_text()
    for unwritable in (tmp_path, tmp_path / "missing" / "job.html"):
        with pytest.raises(SystemExit):
            report.main([folder, "--html", str(unwritable)])
        assert f"--html {unwritable}: " in capsys.readouterr().err


def test_under_fsdp(job):
    def run(rank):
        mesh = features.cpu_mesh(2)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
        for module in (*model, model):
            features.fully_shard(module, mesh)
        train(model, lambda _: rank == 0 and time.sleep(STEP / 2), until_named(job))

    job.run(run, 2, preload=["torch.distributed.fsdp"])
    assert named(job) == ["0"]


def test_the_source_is_named_and_not_the_ranks_that_pass_its_lateness_on(job):
    def run(rank):
        groups = [(pair, dist.new_group(pair)) for pair in ([2, 3], [1, 2], [0, 1])]
        for _ in until_named(job):
            time.sleep(STEP * (1.2 if rank == 3 else 1))
            for pair, group in groups:
                if rank in pair:
                    dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group()

    job.run(run, 4)
    assert named(job) == ["3"]


class Samples(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 2000

    def __getitem__(self, index):
        time.sleep(self.seconds * (index % 2))
        return index


def test_a_loader_that_is_late_with_every_other_batch(job):
    def run(rank):
        batches = iter(torch.utils.data.DataLoader(Samples(2 * STEP * rank)))
        train(
            DistributedDataParallel(torch.nn.Linear(4, 4)),
            lambda _: next(batches),
            until_named(job),
        )

    job.run(run, 2)
    assert named(job) == ["1"]
    assert "in a DataLoader, at test_naming.py" in job.log


def test_garbage_collection(job):
    def run(rank):
        model, callbacks = DistributedDataParallel(torch.nn.Linear(4, 4)), gc.callbacks.copy()
        gc.freeze()  # or a collection would take a tenth of a second
        lists = [[] for _ in range(200_000 * rank)]
        train(model, lambda _: lists and gc.collect(), until_named(job))
        assert gc.callbacks == callbacks

    job.run(run, 2)
    assert named(job) == ["1"]
    assert "in garbage collection" in job.log


def test_silence_on_a_rank_0_that_saves_now_and_then(job):
    def run(rank):
        def save(step):
            if step % 3 == 0:
                time.sleep(2 * STEP * (rank == 0))
                dist.barrier()

        train(DistributedDataParallel(torch.nn.Linear(4, 4)), save)

    job.run(run, 2)
    assert job.complaints == []


def test_silence_on_the_stages_of_a_pipeline(job):
    def run(rank):
        for _ in range(40):
            if rank:
                dist.recv(torch.ones(1), rank - 1)
            time.sleep(STEP if rank == 1 else STEP / 10)
            if rank < 2:
                dist.send(torch.ones(1), rank + 1)
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()

    job.run(run, 3)
    assert job.complaints == []
