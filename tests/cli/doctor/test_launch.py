"""Launcher variables, and which ranks come."""

import signal

import psutil
import pytest

import netns
from cli.doctor.harness import check, free_port, member, rank_variables, verdicts, words
from waiting import has_ended, wait_for

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29500}


def srun(rank, size, per_node):
    return {
        "SLURM_PROCID": rank,
        "SLURM_NTASKS": size,
        "SLURM_STEP_ID": 0,
        "SLURM_LOCALID": rank % per_node,
        "SLURM_NODEID": rank // per_node,
        "SLURM_TASKS_PER_NODE": f"{per_node}(x{size // per_node})",
    }


def launcher_findings(environ):
    return check(member(environ=environ), prefix="launcher", merged=False)


@pytest.mark.parametrize(
    "environ",
    [
        {},
        MASTER,
        {"WORLD_SIZE": 1},
        {"SLURM_PROCID": 0, "SLURM_NTASKS": 16},
        srun(0, 4, 4) | {"SLURM_PTY_PORT": 40000},
        MASTER | srun(9, 16, 8),
        rank_variables(9, 16, 29500) | srun(9, 16, 8),
        rank_variables(9, 16, 29500, LOCAL_WORLD_SIZE=8, TORCHELASTIC_RUN_ID="x") | srun(1, 2, 1),
        rank_variables(9, 16, 29500, LOCAL_RANK=1) | srun(1, 2, 1),
        MASTER | {"OMPI_COMM_WORLD_RANK": 9, "OMPI_COMM_WORLD_SIZE": 16} | srun(1, 2, 1),
    ],
)
def test_sound_launches_pass(environ):
    assert launcher_findings(environ) == []


@pytest.mark.parametrize(
    ("environ", "name", "text"),
    [
        (rank_variables(0, 2, 1) | srun(0, 16, 8), "contradiction", "SLURM_NTASKS=16"),
        (rank_variables(0, 16, 1) | srun(3, 16, 8), "contradiction", "RANK=0, SLURM_PROCID=3"),
        (rank_variables(0, 2, 1, PMI_RANK=0, PMI_SIZE=4), "contradiction", "PMI_SIZE=4"),
        (
            rank_variables(0, 8, 1, OMPI_COMM_WORLD_RANK=0, OMPI_COMM_WORLD_SIZE=4),
            "contradiction",
            "OMPI_COMM_WORLD_SIZE=4",
        ),
        (rank_variables(2, 2, 1), "invalid", "RANK=2 is not below WORLD_SIZE=2"),
        (rank_variables(0, 2, 1, LOCAL_WORLD_SIZE=8), "invalid", "8 ranks on this host"),
        (rank_variables(0, "two", 1), "invalid", "WORLD_SIZE='two'"),
        (rank_variables(0, 2, 70000), "invalid", "MASTER_PORT='70000'"),
        (rank_variables(0, 2, 0), "invalid", "MASTER_PORT=0"),
        (rank_variables(0, 2, 1, "localhost\r"), "invalid", "white space"),
        ({"RANK": 1, "WORLD_SIZE": 2}, "missing", "no MASTER_ADDR and no MASTER_PORT"),
        (MASTER | {"WORLD_SIZE": 2}, "missing", "no RANK"),
        (MASTER | {"RANK": 1}, "missing", "no WORLD_SIZE"),
    ],
)
def test_unsound_launches_fail(environ, name, text):
    (finding,) = launcher_findings(environ)
    assert (finding.check, finding.severity) == (f"launcher.{name}", "failure")
    assert text in words(vars(finding))


def test_under_srun_the_first_node_is_the_master():
    (finding,) = launcher_findings(srun(9, 16, 8) | {"SLURM_JOB_NODELIST": "gpu[07-08]"})
    assert finding.severity == "note"
    assert "MASTER_ADDR=gpu07 and MASTER_PORT=29500" in finding.message


def test_ranks_join_when_rank_0_is_not_on_the_first_node(doctor):
    with netns.Network(2) as net:
        step = {"SLURM_STEP_NODELIST": "host[0-1]"}
        ranks = [
            doctor(
                torch=None,
                prefix=host.prefix,
                SLURMD_NODENAME=host.hostname,
                **srun(rank, 2, 1) | step,
            )
            for rank, host in enumerate(reversed(net.hosts))
        ]
        leader, other = [process.result() for process in ranks]
    assert (leader.status, other.status, other.stdout) == (0, 0, "")
    assert leader.report["collectives"] == "passed"
    assert leader.one("launcher.first-node")["hosts"] == ["host0"]


def test_the_step_of_mpiruns_daemons_gives_no_address():
    mpirun = {"OMPI_COMM_WORLD_RANK": 9, "OMPI_COMM_WORLD_SIZE": 16}
    (finding,) = launcher_findings(mpirun | srun(0, 1, 1) | {"SLURM_STEP_NODELIST": "gpu08"})
    assert finding.check == "launcher.missing" and "no MASTER_ADDR" in finding.message


def test_one_local_rank_twice_on_a_host():
    def ranks(**more):
        return [member(environ=rank_variables(r, 2, 1, LOCAL_RANK=0, **more)) for r in range(2)]

    assert verdicts(check(*ranks())) == [("ranks.local-duplicate", "warning")]
    assert check(*ranks(LOCAL_WORLD_SIZE=1)) == []


def test_world_size_counts_nodes_by_mistake(doctor, agent_store):
    _, agent = agent_store
    ranks = [doctor(**rank_variables(rank, 2, **agent), **srun(rank, 4, 2)) for rank in range(4)]
    leader, *others = [process.result() for process in ranks]
    assert leader.one("launcher.contradiction")["ranks"] == [0, 1, 2, 3]
    assert leader.one("launcher.invalid")["ranks"] == [2, 3]
    assert "4 processes came, but WORLD_SIZE=2" in words(leader.one("ranks.size"))
    assert [(result.status, result.stdout) for result in others] == [(1, "")] * 3


def test_two_processes_claim_rank_0(doctor):
    port = free_port()
    ranks = [doctor(torch=None, **rank_variables(0, 2, port)) for _ in range(2)]
    (leader,) = [result for result in (process.result() for process in ranks) if result.stdout]
    assert leader.problems() == {"ranks.duplicate", "ranks.absent"}
    assert leader.one("ranks.absent")["ranks"] == [1]


def test_absent_ranks_are_named_and_stale_keys_do_no_harm(doctor, agent_store):
    store, agent = agent_store
    first = [doctor(**rank_variables(rank, 2, **agent)) for rank in range(2)]
    assert [process.result().status for process in first] == [1, 1]
    # The earlier deadline rules, and rank 2 first meets the keys of the run before.
    follower = doctor("--timeout", 100, **rank_variables(2, 5, **agent))
    arrivals = f"commcheck/doctor/1/{store.get('commcheck/doctor/1/leader').decode()}/arrivals"
    wait_for(lambda: store.get(arrivals).count(b"\n") == 3)
    process = doctor("--timeout", 1000, expire_at="SIGUSR2", **rank_variables(0, 5, **agent))
    for each in (follower, process):  # until its import of torch has failed
        wait_for(lambda pid=each.pid: any(map(has_ended, psutil.Process(pid).children())))
    process.send_signal(signal.SIGUSR2)
    leader = process.result()
    assert leader.one("ranks.absent")["ranks"] == [1, 3, 4]
    assert leader.one("torch.import")["ranks"] == [0, 2]
    assert follower.result().stdout == ""


def test_a_duplicate_that_comes_late_is_still_counted(doctor, agent_store, tmp_path):
    store, agent = agent_store
    gated = "import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nraise ImportError"
    leader = doctor(torch=gated, **rank_variables(0, 2, **agent))
    doctor(**rank_variables(1, 2, **agent))
    prefix = f"commcheck/doctor/1/{store.get('commcheck/doctor/1/leader').decode()}"
    store.wait([f"{prefix}/roster"])
    doctor(**rank_variables(1, 2, **agent))
    wait_for(lambda: store.get(f"{prefix}/arrivals").count(b"\n") == 3)
    (tmp_path / "go").touch()
    assert leader.result().one("ranks.duplicate")["ranks"] == [1]


def test_without_rank_0_each_rank_reports_alone(doctor, agent_store):
    ranks = [
        doctor(expire_at="first attempt", **rank_variables(r, 3, **agent_store[1])) for r in (1, 2)
    ]
    for rank, process in enumerate(ranks, start=1):
        result = process.result()
        assert not result.report["merged"]
        assert result.one("run.incomplete")["ranks"] == [rank]
        assert "rank 0 never came" in words(result.one("run.incomplete"))
