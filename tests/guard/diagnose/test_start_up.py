"""The guards meet in `init_process_group`, say how many they are, and report a stall there."""

import os
import re
import socket

import pytest
import torch
import torch.distributed as dist

import commcheck
from guard.helpers import linger, set_timings, start_guard, total


def test_one_line_counts_the_guarded_ranks(job):
    job.run(lambda rank: total(), 3, hosts=2, strict=True)
    assert re.findall("commcheck.*", job.log) == ["commcheck: 3 of 3 ranks are guarded (strict)"]


@pytest.mark.parametrize(
    ("guarded", "others"), [((0, 2), "ranks 1, 3 have"), ((1, 2, 3), "rank 0 has")]
)
def test_ranks_without_a_guard_are_named_and_hold_up_nothing(job, guarded, others):
    def run(rank):
        set_timings(unguarded_ranks=0.2)
        if rank in guarded:
            commcheck.guard(strict=True, data=True)
        job.init()
        job.await_log("not started a guard")
        return [total() for _ in range(3)]

    assert job.run(run, 4, init=False) == [[4] * 3] * 4
    (line,) = re.findall("commcheck.*", job.log)
    assert f"{len(guarded)} of 4 ranks are guarded (strict, data); {others} not started" in line


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_only_call_of_a_job_is_checked(job, hosts):
    def run(rank):
        try:
            dist.broadcast(torch.zeros(4, dtype=torch.int32 if rank else torch.float32), 0)
        except commcheck.MismatchError:
            return "raised"
        return "passed"

    results = job.run(run, hosts=hosts, may_die=[0, 1])
    assert "MismatchError: broadcast (call 1): rank 1 disagrees on the dtype" in job.log
    if hosts == 1:
        assert results == ["raised"] * 2


@pytest.mark.parametrize("has_guard", [True, False])
def test_a_rank_that_does_not_come_to_init_process_group(job, has_guard):
    def download_data():
        job.await_log("init_process_group waited")

    def run(rank):
        set_timings(unguarded_ranks=0.2)
        if has_guard or rank == 0:
            commcheck.guard()
        job.meet("started", range(2))
        if rank == 1:
            download_data()
        job.init()
        return total()

    assert job.run(run, init=False, warn_after=2 if has_guard else 0.3) == [2, 2]
    where = "has not called it; now in.*download_data" if has_guard else "unknown"
    assert re.search(rf"(?s)init_process_group waited [\d.]+ s for rank 1\n.*{where}", job.log)


def test_a_second_init_on_the_same_address_after_a_pause(job):
    def run(rank):
        start_guard()
        totals = []
        for stage in range(3):
            job.init()
            totals.append(total(length=1 + stage))
            dist.destroy_process_group()
            job.meet(f"left-{stage}", range(2))
            if (stage, rank) == (0, 0):
                linger()  # Rank 1 must not find the last stage's store still open.
        return totals

    assert job.run(run, init=False, store="rank0") == [[2] * 3] * 2
    assert job.log.count("2 of 2 ranks are guarded") == 3 and not job.complaints


def test_a_server_of_the_programs_own_at_the_masters_address_is_left_alone(job):
    def run(rank):
        with socket.create_server(("127.0.0.1", 0)) as server:
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(server.getsockname()[1]))
            commcheck.guard()
            server.settimeout(0.5)
            with pytest.raises(TimeoutError):
                server.accept()

    job.run(run, init=False, warn_after=0.1)
