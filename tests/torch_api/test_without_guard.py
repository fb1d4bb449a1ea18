"""Where the dispatcher does not allow the guard, it says so once and the program runs on."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from commcheck._comm import registry, watching
from commcheck.testing import run_ranks
from commcheck.testing._launch import launch
from waiting import wait_for

NOTICE = "does not let it see collectives, so the program runs unguarded"


def guard_on_an_old_torch():
    if features.GUARD:
        del torch._ops.OpOverload.redispatch
    commcheck.guard()


def test_the_function(capsys):
    def body(rank):
        guard_on_an_old_torch()
        assert registry._registry is not None  # so `commcheck status` finds the job
        commcheck.guard(strict=True)
        dist.all_reduce(total := torch.ones(1))
        return commcheck.safe_all_reduce(total.item())

    assert run_ranks(body, 2) == [4, 4]
    said = [line for line in capsys.readouterr().err.splitlines() if "commcheck guard" in line]
    assert len(said) == 2 and all(NOTICE in line and "safe_all_reduce" in line for line in said)


def test_groups_that_come_later_are_watched():
    def body(rank):
        guard_on_an_old_torch()
        assert watching._thread is None  # A process that is no rank gets no thread.
        dist.init_process_group("gloo")
        wait_for(lambda: registry._registry)
        dist.barrier()

    launch(body, 2, init=False)


@pytest.mark.skipif(features.GUARD, reason="this torch allows the guard")
@pytest.mark.parametrize("by_variable", [False, True])
def test_the_command_and_the_variable(by_variable, tmp_path):
    script = tmp_path / "train.py"
    script.write_text("import sys, torch\nprint('trained', file=sys.stderr)\n")
    result = subprocess.run(
        [sys.executable, *([] if by_variable else ["-m", "commcheck", "guard"]), script],
        env=os.environ | {"COMMCHECK_GUARD": "strict" * by_variable},
        capture_output=True,
        text=True,
        timeout=120,
        check=True,
    )
    notice, last = result.stderr.splitlines()
    assert NOTICE in notice and last == "trained"
