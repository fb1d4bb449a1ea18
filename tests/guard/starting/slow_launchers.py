"""The recipes of docs/launchers.md that are slow or need more packages.

`make test-launchers` runs them.
"""

import contextlib
import subprocess
import sys

import pytest

import netns
from guard.launching import PROGRAMS, assert_named, lightning, run, torchrun

pytestmark = pytest.mark.timeout(600)

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
SlurmdParameters=config_overrides
AuthType=auth/none
CredType=cred/none
SlurmUser=root
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
"""


@pytest.fixture(params=[[], ["--fault"]], ids=["healthy", "fault"])
def fault(request):
    return request.param


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Slurm runs without authentication, and DeepSpeed leaves files in /dev/shm."""
    monkeypatch.chdir(tmp_path)
    with netns.Network(1) as network:
        yield network.hosts[0]


@pytest.fixture
def isolated(host):
    """The prefix of a command that nothing else can reach."""
    return [*host.prefix, "GLOO_SOCKET_IFNAME=lo"]


@pytest.fixture
def slurm(host, isolated, tmp_path):
    """The prefix of a command on a cluster of one node."""
    configuration = tmp_path / "slurm.conf"
    configuration.write_text(SLURM_CONF.format(host=host.hostname, directory=tmp_path))
    prefix = [*isolated, f"SLURM_CONF={configuration}"]
    with contextlib.ExitStack() as daemons:
        for name in ("slurmctld", "slurmd"):
            daemon = daemons.enter_context(subprocess.Popen([*prefix, name, "-D"]))
            daemons.callback(daemon.kill)
        yield prefix


def check(done, fault, *places, **error):
    if fault:
        assert_named(done, *places, **error)
    else:
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("start", [torchrun, lightning])
def test_a_healthy_job(start, tmp_path):
    check(start(tmp_path), fault=False)


def test_srun(slurm, fault, tmp_path):
    srun = ["srun", "--ntasks=2", "--kill-on-bad-exit", sys.executable, PROGRAMS / "with_ddp.py"]
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    done = run(tmp_path, *slurm, *srun, *fault, guard="1", **master)
    check(done, fault, "all_reduce.* at with_ddp.py", "barrier.* at with_ddp.py")


def test_accelerate_launch_with_trainer(isolated, fault, tmp_path):
    # Without --multi_gpu it starts one process, or needs MPI. The program chooses the CPU.
    launch = [sys.executable, "-m", "accelerate.commands.accelerate_cli", "launch"]
    launch += ["--multi_gpu", "--num_processes=2"]
    private = {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    program = [PROGRAMS / "with_trainer.py", *fault]
    done = run(tmp_path, *isolated, *launch, *program, guard="1", timeout=300, **private)
    check(done, fault, "with_trainer.py.*evaluat", "with_trainer.py.*backward")


@pytest.mark.parametrize("way", ["variable", "command"])
def test_deepspeed(way, isolated, fault, tmp_path, tmp_path_factory):
    options = ["--num_accelerators=2"]
    options += ["--module", "commcheck", "guard"] if way == "command" else []
    done = run(
        tmp_path,
        *[*isolated, "deepspeed", *options, PROGRAMS / "with_deepspeed.py", *fault],
        guard="1" if way == "variable" else None,
        timeout=500,  # the first run compiles an extension
        DS_ACCELERATOR="cpu",
        TORCH_EXTENSIONS_DIR=str(tmp_path_factory.getbasetemp() / "extensions"),
        TRITON_CACHE_DIR=str(tmp_path),
    )
    places = "with_deepspeed.py.*save_checkpoint", "with_deepspeed.py.*allreduce_gradients"
    # ZeRO has a group of its own, so the ranks wait in different groups.
    check(done, fault, *places, error="MissingRankError")
