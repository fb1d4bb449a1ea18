"""A job is never worse off for being guarded: what a fault does to a rank and its exit status."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from commcheck.testing import RanksFailed
from guard.helpers import caught, group_on_unknown_backend, linger, signal_store, total
from waiting import has_ended, wait_for


@pytest.mark.parametrize("backend", ["gloo", "unknown"])
def test_a_rank_that_runs_its_own_code_is_never_ended(job, backend):
    """Rank 0 lingers before it hears of the fault, and again after."""

    def run(rank):
        group = group_on_unknown_backend() if backend == "unknown" else None
        if rank == 1:
            job.await_marks("launched")
            caught(total, group, length=2)
            job.await_marks("saved")
            os._exit(0)
        dist.all_reduce(torch.ones(1), group=group, async_op=True)
        job.mark("launched")
        job.await_log("MismatchError")
        linger()
        error = caught(total, group)
        linger()
        job.mark("saved")
        os._exit(0 if isinstance(error, commcheck.MismatchError) else 2)  # Gloo would wait

    results = job.run(run, may_die=[0, 1])
    assert results[0].how == "exited with status 0"
    assert "ends rank" not in job.log


def test_survivors_go_on_in_their_own_group_and_exit_with_0(job):
    def run(rank):
        survivors = dist.new_group([0, 1])
        job.meet("connected", range(3))
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        error = caught(total)
        linger()
        return error.ranks, total(survivors)

    assert job.run(run, 3, may_die=[2])[:2] == [((2,), 2)] * 2


def test_a_rank_that_cannot_be_woken_is_ended_and_told_so(job):
    def run(rank):
        if rank == 0:
            return dist.new_group([0, 1])
        job.await_log("still waiting: new_group")
        caught(dist.new_group, [1])
        job.await_log("ends rank 0 with status 1")

    assert job.run(run, warn_after=0.1, may_die=[0, 1])[0].how == "exited with status 1"
    assert "MismatchError: new_group" in job.log


@pytest.mark.parametrize("strict", [False, True])
def test_a_caught_error_leaves_the_exit_status_alone(job, strict):
    errors = job.run(lambda rank: caught(total, length=1 + rank), strict=strict)
    assert [type(error) for error in errors] == [commcheck.MismatchError] * 2
    assert "status" not in job.log


def test_a_wrong_value_that_may_have_been_used_fails_the_rank_that_caught_the_error(
    job, monkeypatch
):
    monkeypatch.setenv("COMMCHECK_LINKS", "0")

    def run(rank):
        pair = dist.new_group()
        job.meet("connected", range(2))
        if rank == 0:  # Hosts compare through the store, so the call ends before they can.
            signal_store(signal.SIGSTOP)
        job.meet("frozen", range(2))
        dist.all_reduce(torch.ones(1, dtype=[torch.int32, torch.float32][rank]), group=pair)
        job.meet("used", range(2))
        signal_store(signal.SIGCONT)
        assert isinstance(wait_for(lambda: caught(total, pair)), commcheck.MismatchError)
        job.meet("caught", range(2))

    with pytest.raises(RanksFailed, match="returned, then exited with status 1"):
        job.run(run, hosts=2)
    assert "because a wrong value may have been used" in job.log


def test_a_listener_thread_outlives_its_peer(job):
    def run(rank):
        control = dist.new_group()
        job.meet("connected", range(2))
        if rank == 1:
            return total()
        errors = []
        listener = threading.Thread(
            target=lambda: errors.append(caught(dist.recv, torch.ones(1), 1, control))
        )
        listener.start()
        total()
        listener.join()
        linger()
        return errors

    (error,), _ = job.run(run)
    assert isinstance(error, RuntimeError)
    assert not job.complaints


def test_a_listener_thread_that_starts_after_its_peer_has_left(job):
    def run(rank):
        control = dist.new_group()
        peer = psutil.Process(job.pid(1 - rank))
        job.meet("connected", range(2))
        if rank == 0:
            wait_for(lambda: has_ended(peer))
            return (
                ThreadPoolExecutor().submit(caught, dist.recv, torch.ones(1), 1, control).result()
            )

    assert isinstance(job.run(run)[0], RuntimeError)
    assert not job.complaints


@pytest.mark.parametrize("leaves", ["without a word", "without the barrier"])
def test_a_barrier_whose_handle_is_dropped_may_end_in_any_way(job, leaves):
    def run(rank):
        group = dist.new_group()
        peer = psutil.Process(job.pid(1 - rank))
        job.meet("connected", range(2))
        if rank == 0:
            dist.barrier(group, async_op=True)
            job.mark("launched")
            wait_for(lambda: has_ended(peer))
            return linger()
        job.await_marks("launched")
        if leaves == "without a word":
            os._exit(0)

    job.run(run, may_die=[1])
    assert not job.complaints


def test_a_rank_that_leaves_without_a_word_after_its_last_call_is_no_fault(job):
    def run(rank):
        if rank == 2:
            job.await_marks("sent")
            linger()
        parts = list(torch.zeros(3, 1)) if rank == 0 else None
        dist.gather(torch.tensor([rank + 1.0]), parts)
        if rank == 1:
            job.mark("sent")
            os._exit(0)
        return parts and [int(part) for part in parts]

    assert job.run(run, 3, may_die=[1])[0] == [1, 2, 3]
    assert not job.complaints


@pytest.mark.parametrize("strict", [False, True])
def test_calls_that_the_backend_refuses_on_all_ranks(job, strict):
    def run(rank):
        one = torch.ones(2)
        errors = [caught(dist.all_gather, [torch.ones(3), torch.ones(3)], one)]
        errors += [caught(dist.all_gather, [one] * (3 + rank), one)]
        errors += [caught(dist.all_reduce, one.to(features.REFUSED_DTYPE))]
        return [isinstance(e, commcheck.CommCheckError) or e is None for e in errors], total()

    assert job.run(run, strict=strict) == [([False] * 3, 2)] * 2
    assert not job.complaints


def test_nan_is_one_warning_for_a_place_even_in_strict_mode(job):
    def run(rank):
        for _ in range(3):
            dist.all_reduce(torch.tensor([1.0, torch.nan if rank else 1.0]))
            total()

    job.run(run, strict=True, data=True)
    (warning,) = job.complaints
    assert "warning: rank 1 feeds NaN into all_reduce at test_harm.py" in warning


def test_a_blocked_rank_is_not_ended_while_another_thread_saves(job):
    def save():
        job.await_log("MismatchError")
        linger()
        linger()
        job.mark("saved")

    def run(rank):
        if rank == 0:
            threading.Thread(target=save).start()
            return dist.new_group([0, 1])
        job.await_log("still waiting: new_group")
        caught(dist.new_group, [1])
        job.await_log("ends rank 0 with status 1")

    job.run(run, warn_after=0.1, may_die=[0, 1])
    assert job.has_happened("saved")


def test_a_program_that_joins_every_thread_finds_none_of_the_guards(job):
    def run(rank):
        total()
        return threading.enumerate() == [threading.current_thread()], threading.active_count()

    assert job.run(run, hosts=2) == [(True, 1)] * 2


def test_calls_that_the_backend_refuses_on_one_rank_are_not_counted(job):
    def run(rank):
        two, three = torch.ones(2), torch.ones(3)
        if rank == 0:
            job.await_marks("launched")
            for call, *arguments in [
                (dist.all_gather, [two, two], three),
                (dist.all_gather, [two, two], two.to_sparse()),
                (dist.scatter, two, [three, three]),
                (dist.all_to_all_single, two, torch.ones(4)[::2]),
            ][: 3 if features.gloo_has("strided all_to_all_single") else 4]:
                with pytest.raises((RuntimeError, ValueError)) as refusal:
                    call(*arguments)
                assert not isinstance(refusal.value, commcheck.CommCheckError)
        work = dist.all_reduce(two, async_op=True)
        job.mark("launched")
        work.wait()
        return two.tolist()

    assert job.run(run) == [[2, 2]] * 2
    assert not job.complaints


@pytest.mark.parametrize("raises", [False, True])
def test_a_call_that_strict_mode_holds_goes_before_a_signals_handler(job, raises):
    def handle(*_):
        job.mark("handling")
        if raises:
            raise KeyboardInterrupt
        dist.barrier()

    def run(rank):
        signal.signal(signal.SIGUSR1, handle)
        if rank == 1:
            job.await_log("still waiting")
            os.kill(job.pid(0), signal.SIGUSR1)
            job.await_marks("handling")
        values = torch.ones(1)
        with contextlib.suppress(KeyboardInterrupt):
            dist.all_reduce(values)
        if raises or rank == 1:
            dist.barrier()
        return int(values)

    assert job.run(run, strict=True, warn_after=0.1) == [2, 2]


def test_receives_that_share_a_buffer_are_not_taken_for_damage(job):
    def run(rank):
        sink = torch.zeros(2)
        works = [dist.irecv(sink, 0) if rank else dist.isend(sink + n, 1) for n in range(3)]
        for work in works:
            work.wait()
        return [total() for _ in range(2)]

    assert job.run(run, strict=True, data=True) == [[2, 2]] * 2
    assert not job.complaints


def test_a_broadcast_into_a_flat_buffer(job):
    def run(rank):
        dist.broadcast(values := torch.zeros(4) if rank else torch.eye(2), 0)
        return values.flatten().tolist()

    assert job.run(run, strict=True, data=True) == [[1, 0, 0, 1]] * 2
