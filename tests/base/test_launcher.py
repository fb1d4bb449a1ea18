import os
import pty
import subprocess
import sys

import pytest

from commcheck._base.launcher import claims, first_host

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "17",
    "SLURM_NTASKS": "64",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[07-09]",
}


def test_srun_speaks_of_its_step():
    (claim,) = claims(SRUN | {"PMI_RANK": "17", "PMI_SIZE": "20"})
    assert (claim.launcher, claim.rank, claim.size) == ("Slurm", 17, 20)
    assert (claim.local_rank, claim.local_size, claim.master_addr) == (1, 4, "gpu07")
    assert claim.job_id == "77.0"


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_or_an_interactive_shell_is_no_launch(step):
    assert claims({"SLURM_PROCID": "0", "SLURM_NTASKS": "16"} | step) == []


def test_the_innermost_launcher_comes_first():
    found = claims(SRUN | {"RANK": "3", "WORLD_SIZE": "8", "TORCHELASTIC_RUN_ID": "none"})
    assert [(claim.launcher, claim.size) for claim in found] == [("torchrun", 8), ("Slurm", 20)]


def test_bad_values_are_reported_with_their_variable():
    (claim,) = claims({"RANK": "9", "WORLD_SIZE": " 2\r", "MASTER_PORT": "http"})
    assert (claim.rank, claim.size, claim.master_port) == (9, 2, None)
    assert claim.problems == (
        "MASTER_PORT='http' is not a whole number from 0 to 65535",
        "RANK=9 is not below WORLD_SIZE=2",
    )


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [("a", "a"), ("a,b", "a"), ("gpu[07-09,12],cpu1", "gpu07"), ("r[1-2]n[3,5]-ib", "r1n3-ib")],
)
def test_first_host(nodelist, host):
    assert first_host(nodelist) == host


def test_the_nodes_own_tasks_outrank_the_table():
    (claim,) = claims(SRUN | {"SLURM_NODEID": "0", "SLURM_GTIDS": "16,17"})
    assert claim.local_size == 2


@pytest.mark.parametrize(
    ("variables", "first"),
    [
        ({"SLURM_LOCALID": "0", "SLURMD_NODENAME": "gpu07"}, True),
        ({"SLURM_LOCALID": "1", "SLURMD_NODENAME": "gpu07"}, False),
        ({"SLURM_LOCALID": "0", "SLURMD_NODENAME": "gpu08", "SLURM_NODEID": "0"}, False),
        ({"SLURM_LOCALID": "0", "SLURM_NODEID": "0"}, True),
    ],
)
def test_the_first_task_on_the_first_node_may_have_any_rank(variables, first):
    assert claims(SRUN | variables)[0].first_on_master is first


PTY = SRUN | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_PTY_PORT": "40000"}


def test_only_task_0_can_be_the_shell_of_srun_pty():
    assert claims(PTY) == []
    assert len(claims(PTY | {"SLURM_PROCID": "1"})) == 1


@pytest.mark.parametrize(
    ("terminal", "job_control", "launched"),
    [(True, True, False), (True, False, True), (False, True, True)],
    ids=["typed into a shell", "a script under --pty", "a step started from the shell"],
)
def test_a_shell_is_told_from_a_task_that_inherits_its_variables(terminal, job_control, launched):
    task = f"""
import fcntl, os, termios
from commcheck._base.launcher import claims
if {terminal}:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)
os.environ["SLURM_TASK_PID"] = str(os.getpid())
if os.fork():
    os.wait()
else:
    if {job_control}:
        os.setpgid(0, 0)
    print(bool(claims()))
"""
    screen, keyboard = pty.openpty()
    with open(screen, "rb"), open(keyboard, "rb") as stdin:
        options = {"stdin": stdin, "env": os.environ | PTY, "start_new_session": True}
        output = subprocess.check_output([sys.executable, "-c", task], timeout=60, **options)
    assert output.decode().strip() == str(launched)
