"""No false alarm: correct programs give the same bits with the guard as without it."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist

import commcheck
from commcheck.testing._launch import launch
from guard.helpers import complaints_in
from guard.intercept import frameworks, healthy

# Each adds to the last.
MODES = [None, {}, {"data": True}, {"strict": True}]
EXTREMES = [None, {}, {"strict": True, "data": True}]


def compare_modes(programs, rank, directory, modes):
    warnings.simplefilter("ignore")
    expected = {}
    for step, mode in enumerate(modes):
        if mode is not None:
            commcheck.guard(**mode)
        for program in programs:
            torch.manual_seed(rank)
            arguments = [rank, dist.get_world_size(), directory / f"{program.__name__}{step}"]
            got = bits(program(*arguments[: len(inspect.signature(program).parameters)]))
            assert got == expected.setdefault(program, got), (program.__name__, mode)


def bits(value):
    if isinstance(value, list):
        return [bits(each) for each in value]
    return (value.shape, commcheck.checksum(value)) if torch.is_tensor(value) else value


def said_by_guard(capsys):
    return complaints_in(capsys.readouterr().err)


@pytest.mark.parametrize("hosts", [1, 2])
def test_plain_programs(hosts, tmp_path, capsys):
    launch(lambda rank: compare_modes(healthy.PLAIN, rank, tmp_path, MODES), 3, hosts=hosts)
    assert not said_by_guard(capsys)


def test_training(tmp_path, capsys):
    launch(
        lambda rank: compare_modes(healthy.TRAINING, rank, tmp_path, EXTREMES),
        2,
        timeout=170,
        preload=["torch._dynamo"],
    )
    assert all("warning: rank" in line and "NaN" in line for line in said_by_guard(capsys))


def test_frameworks(tmp_path, capsys):
    launch(
        lambda rank: compare_modes(frameworks.ALL, rank, tmp_path, EXTREMES),
        2,
        hosts=2,
        timeout=170,
        preload=["torch._dynamo"],
    )
    assert not said_by_guard(capsys)
