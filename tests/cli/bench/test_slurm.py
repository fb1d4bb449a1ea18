"""Real ranks under the variables of srun."""

import os

import netns


def srun_out_of_order(rank):
    """As with topology order: rank 0 is on the second node."""
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "LOCAL_RANK"):
        del os.environ[name]
    for name in [name for name in os.environ if name.startswith(("TORCHELASTIC", "LOCAL_"))]:
        del os.environ[name]
    os.environ.update(
        SLURM_JOB_ID="7",
        SLURM_STEP_ID="0",
        SLURM_STEP_NUM_TASKS="2",
        SLURM_STEP_NODELIST="host[0-1]",
        SLURMD_NODENAME=os.uname().nodename,
        SLURM_PROCID=str(1 - rank),
        SLURM_GTIDS=str(1 - rank),
        SLURM_LOCALID="0",
    )


def test_ranks_join_when_rank_0_is_not_on_the_first_node(bench):
    with netns.Network(2) as network:
        run = bench("--collective broadcast -e 8 -n 2 -T 30", 2, srun_out_of_order, network)
    assert run.statuses == [0, 0], run.output
    assert [member["host"] for member in run.report["job"]["members"]] == ["host1", "host0"]
