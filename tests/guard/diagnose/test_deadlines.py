"""A late rank is reported. It is an error only when the backend or the user says so."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from guard.helpers import (
    ClaimsGpu,
    caught,
    linger,
    set_timeout,
    signal_store,
    total,
)


def stay_away_or_call(job, rank):
    if rank == 1:
        return job.await_marks("raised")
    error = caught(total)
    job.mark("raised")
    return type(error), error.ranks, str(error), repr(error.__cause__)


@pytest.mark.parametrize("strict", [False, True])
def test_a_late_rank_is_only_a_warning_with_its_stack_and_the_time(job, strict):
    def load_batch():
        job.await_log("still waiting")
        linger()

    def run(rank):
        if rank == 1:
            load_batch()
        return total()

    assert job.run(run, strict=strict, warn_after=0.2) == [2, 2]
    assert job.log.count("for rank 1") == 1 and "Error" not in job.log
    dated = r"\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\] commcheck guard: still waiting: all_reduce"
    assert re.search(rf"(?s){dated} .* for rank 1\n.*load_batch", job.log)


@features.needs(hasattr(dist.ProcessGroup, "set_timeout"), "way to change Gloo's own time-out")
def test_the_backends_timeout_gets_its_cause(job):
    def run(rank):
        set_timeout(0.5)
        job.meet("ready", range(2))
        return stay_away_or_call(job, rank)

    kind, ranks, text, cause = job.run(run)[0]
    assert (kind, ranks) == (commcheck.MissingRankError, (1,))
    assert re.search(r"(?s)stay_away_or_call.*The backend raised .*Timed out", text)
    assert "Timed out" in cause


def test_a_call_that_strict_mode_holds_has_the_groups_timeout(job):
    def run(rank):
        set_timeout(0.5)
        job.meet("ready", range(2))
        return stay_away_or_call(job, rank)

    kind, ranks, _, cause = job.run(run, strict=True)[0]
    assert (kind, ranks, cause) == (commcheck.MissingRankError, (1,), "None")


def test_the_users_timeout_is_raised_long_before_the_backends(job):
    kind, ranks, _, cause = job.run(lambda rank: stay_away_or_call(job, rank), limit=0.3)[0]
    assert (kind, ranks, cause) == (commcheck.MissingRankError, (1,), "None")


def test_where_a_calls_end_is_unseen_the_timeout_is_left_to_the_backend(job):
    def run(rank):
        set_timeout(0.5, group := dist.new_group())
        job.meet("ready", range(2))
        if rank == 0:
            dist.all_reduce(torch.ones(1).as_subclass(ClaimsGpu), group=group, async_op=True)
        job.await_log(r"(?s)about to time out: all_reduce .* for rank 1\n.*Last collectives")
        linger()
        assert "Error" not in job.log  # until rank 1 leaves without the call
        return total()

    assert job.run(run) == [2, 2]


def test_time_in_which_the_job_is_suspended_does_not_count(job):
    def run(rank):
        pair = dist.new_group([0, 1])
        if rank == 2:
            job.await_log("still waiting")
            for number in signal.SIGSTOP, signal.SIGCONT:
                os.kill(job.pid(0), number)
                os.kill(job.pid(1), number)
                time.sleep(2 if number == signal.SIGSTOP else 0.3)
            return job.mark("resumed")
        if rank == 1:
            job.await_marks("resumed")
        return total(pair)

    assert job.run(run, 3, warn_after=0.1, limit=2) == [2, 2, None]


def test_a_frozen_store_holds_up_no_call_in_strict_mode(job, monkeypatch):
    monkeypatch.setenv("COMMCHECK_LINKS", "0")

    def run(rank):
        total()
        job.meet("ready", range(2))
        signal_store(signal.SIGSTOP)
        totals = [total() for _ in range(3)]
        job.await_log(f"rank {rank} cannot reach the job's store")
        job.meet("done", range(2))
        signal_store(signal.SIGCONT)
        return totals

    assert job.run(run, strict=True, hosts=2) == [[2] * 3] * 2
    assert len(job.complaints) == 2
