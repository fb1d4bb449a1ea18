"""Only the end of a chain of waits is blamed, and the report reaches the log that is read."""

import linecache
import logging
import os
import re
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist

import commcheck
import strikes
from guard import late_arrivals
from guard.helpers import caught, set_timings, total
from waiting import Flags, wait_for


def total_on_a_thread(group):
    (thread := threading.Thread(target=total, args=[group])).start()
    thread.join()


# Each waits for the last rank of its group.
WAITS = {
    "collective": total,
    "message": lambda group: dist.recv(torch.ones(1), 2, group),
    "future": lambda group: dist.barrier(group, async_op=True).get_future().wait(),
    "thread": total_on_a_thread,
    "checked call": lambda group: commcheck.safe_barrier(group=group),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_chain_of_waits_is_followed_across_groups(job, wait):
    def read_shard(back):
        job.await_log(r"still waiting: all_reduce \(call 1 of group 1.*\n")
        if wait == "message":
            dist.send(torch.ones(1), 1, back)
        else:
            WAITS[wait](back)

    def run(rank):
        front, back = dist.new_group([0, 1]), dist.new_group([1, 2])
        if rank == 2:
            return read_shard(back)
        if rank == 1:
            WAITS[wait](back)
        else:
            job.await_log("waited .* for rank 2")
        return total(front)

    assert job.run(run, 3, hosts=3, warn_after=0.4) == [2, 2, None]
    assert re.search(
        r"(?s)of group 1, ranks 0-1\) waited [\d.]+ s for rank 2\n.*read_shard"
        r".*rank 1 .*waiting in [^\n]*for rank 2",
        job.log,
    )


def test_a_rank_that_has_left_over_anothers_death_is_not_blamed(job):
    def run(rank):
        front, back = dist.new_group([0, 1]), dist.new_group([1, 2])
        job.meet("connected", range(3))
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        blamed = caught(total, back if rank else front).ranks
        if rank == 1:
            dist.destroy_process_group()  # `front` keeps its connections open
        job.meet("raised", range(2))
        return blamed

    assert job.run(run, 3, may_die=[2])[:2] == [(2,), (2,)]


def test_a_tie_that_an_absent_rank_would_decide_names_both_sides(job):
    def run(rank):
        set_timings(stragglers=0.1)
        blamed = caught(total, length=1 + rank).ranks if rank < 2 else None
        job.meet("raised", range(3))
        return blamed

    assert job.run(run, 3) == [(0, 1), (0, 1), None]


@pytest.mark.parametrize(("size", "is_tie"), [(2, True), (3, False), (4, True)])
def test_a_tie_is_called_one(job, size, is_tie):
    errors = job.run(lambda rank: caught(total, length=1 + rank % 2), size, strict=True)
    assert [("It is a tie" in str(error)) for error in errors] == [is_tie] * size


def test_a_message_that_is_polled_in_vain(job):
    def run(rank):
        work = (dist.irecv if rank else dist.isend)(torch.ones(1), 1 - rank)
        wait_for(lambda: work.is_completed() or "is polled" in job.log)
        work.wait()

    job.run(run, warn_after=0.3)
    assert re.search(r"(?s)is polled by rank \d.*made it at test_blame.py.*until wait\(\)", job.log)


def test_a_report_shows_in_the_log_of_rank_0_although_only_that_rank_logs(job):
    def run(rank):
        own = job.directory / f"rank-{rank}"
        os.dup2(os.open(own, os.O_WRONLY | os.O_CREAT), 2)
        logging.basicConfig(level=logging.CRITICAL if rank else logging.INFO, force=True)
        if rank == 0:
            wait_for(lambda: "still waiting" in own.read_text())
        total()
        return own.read_text()

    for log in job.run(run, warn_after=0.2):
        assert re.search(r"(?s)still waiting: all_reduce .* for rank 0\n.*wait_for", log), log


def test_sigterm_is_called_that_and_nobody_is_blamed(job):
    def run(rank):
        set_timings(sigterm_store=2)
        job.meet("ready", range(2))
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(60)

    assert [each.how for each in job.run(run, may_die=[0, 1])] == ["was killed by SIGTERM"] * 2
    assert "terminated by SIGTERM" in job.log
    assert "killed" not in job.log and not job.complaints


def test_a_peer_of_a_terminated_rank_is_told_why(job):
    def run(rank):
        set_timings(sigterm_store=2)
        job.meet("ready", range(2))
        if rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        return caught(total)

    error = job.run(run, may_die=[1])[0]
    assert error.ranks == (1,)
    assert "terminated by SIGTERM" in str(error) and "out-of-memory" not in str(error)


def test_cancelling_a_stalled_job_shows_where_each_rank_was(job):
    def write_checkpoint():
        job.await_log("still waiting")
        for rank in 1, 0, 2:
            os.kill(job.pid(rank), signal.SIGTERM)
        time.sleep(60)

    def run(rank):
        set_timings(sigterm_stall=0.1, sigterm_store=1.5, sigterm_head_start=0.6)
        write_checkpoint() if rank == 2 else total()

    job.run(run, 3, warn_after=0.3, may_die=range(3))
    _, report = job.log.split("ranks 0-2 terminated by SIGTERM after waiting", 1)
    assert re.match(r" [\d.]+ s for rank 2\n", report)
    assert re.search(r"(?s)rank 2 .*write_checkpoint.*was waiting in all_reduce", report)


def test_a_programs_own_handler_of_sigterm_is_left_alone(job):
    def run(rank):
        signal.signal(signal.SIGTERM, lambda *_: job.mark(rank))
        os.kill(os.getpid(), signal.SIGTERM)
        job.await_marks(rank)
        return total()

    assert job.run(run) == [2, 2]
    assert "SIGTERM" not in job.log


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_silent_rank_that_has_made_the_call_is_not_blamed(job, hosts):
    """On two hosts, only rank 2 can vouch for rank 3."""

    def run(rank):
        flags = Flags(job.directory)
        if rank == 3:
            dist.all_reduce(torch.ones(1), async_op=True)
        if rank in (1, 3):
            flags.wait([] if rank == 3 else [3])
            strikes.hold_the_gil(flags, str(rank))
        flags.wait([1, 3])
        error = caught(total)
        job.meet("raised", [0, 2])
        return error

    first, _, second, _ = job.run(run, 4, hosts=hosts, limit=2, abandon=[1, 3])
    assert first.ranks == second.ranks == (1,)
    assert re.search("rank 3 .*unknown: it has made the call", str(first))


def test_seeded_late_arrivals_among_eight_ranks(job):
    """`bench/late_arrivals.py --guard` makes many more."""
    results = late_arrivals.run(job, range(4), hosts=2)
    assert not (results.split or results.innocent or results.unraised or results.deadlocks)


def test_a_call_on_autograds_own_thread_is_located_at_the_backward_pass(job):
    """autograd hands deeply nested passes to another thread, as it does those of a GPU."""

    @torch.enable_grad()
    def nest(depth, length):
        leaf = torch.ones(length, requires_grad=True)
        leaf.register_hook((lambda _: nest(depth - 1, length)) if depth else dist.all_reduce)
        leaf.sum().backward()

    def run(rank):
        with pytest.raises((commcheck.MismatchError, SystemError)):  # torch loses it on the way
            nest(61, 1 + rank)

    job.run(run, strict=True)
    line = re.search(r"rank 0  all_reduce.* at test_blame.py:(\d+)", job.log)[1]
    assert linecache.getline(__file__, int(line)).strip() == "leaf.sum().backward()"
