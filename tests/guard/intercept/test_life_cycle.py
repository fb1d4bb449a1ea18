"""The guard starts and ends with the default group, and needs no other rank to have one."""

import contextlib
import gc
import os
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from commcheck.testing import RanksFailed
from commcheck.testing._launch import launch
from guard.helpers import hurry, linger, set_timings
from waiting import wait_for


@pytest.mark.parametrize("store", ["rank0", "file"])
def test_it_lets_go_of_each_group_and_guards_the_next(store, tmp_path):
    def run(rank):
        commcheck.guard(strict=True)
        address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
        for life in range(3):
            method = f"file://{tmp_path}/{life}" if store == "file" else address
            dist.init_process_group("gloo", method, rank=rank, world_size=2)
            group = weakref.ref(dist.group.WORLD)
            dist.all_reduce(torch.ones(1 + life))
            with pytest.raises(commcheck.MismatchError, match=r"\(call 2\)"):
                dist.all_reduce(torch.ones(2 + rank))
            dist.barrier()
            dist.destroy_process_group()
            gc.collect()
            assert group() is None
            (tmp_path / f"left-{life}-{rank}").touch()
            wait_for((tmp_path / f"left-{life}-{1 - rank}").exists)

    launch(run, 2, hosts=2, store=store, init=False)


def test_a_rank_without_a_guard_is_no_fault(capsys):
    def run(rank):
        hurry()
        set_timings(unguarded_ranks=0.1)
        if rank == 0:
            commcheck.guard()
        for _ in range(3):
            time.sleep(0.2 * rank)  # so that it is asked about the call
            dist.all_reduce(one := torch.ones(1))
            assert one == 2

    launch(run, 2)
    assert "commcheck guard" not in capsys.readouterr().err


def test_a_receive_that_nobody_waits_for_has_no_deadline(job):
    def run(rank):
        if rank == 0:
            work = dist.irecv(value := torch.zeros(1), 1)
            linger()
            job.mark("lingered")
            job.await_marks("sent")
            work.wait()
            return value.item()
        job.await_marks("lingered")
        work = dist.isend(torch.ones(1), 0)
        job.mark("sent")
        return work.wait()

    assert job.run(run, limit=0.3)[0] == 1


def test_unknown_operators_are_named(capsys):
    def run(rank):
        library = torch.library.Library("c10d", "FRAGMENT")
        library.define("shuffle_(Tensor t, __torch__.torch.classes.c10d.ProcessGroup group) -> ()")
        commcheck.guard()

    launch(run, 1)
    assert "go unchecked: c10d::shuffle_\n" in capsys.readouterr().err


def test_strict_mode_does_not_hold_calls_while_the_store_s_host_is_leaving():
    def run(rank):
        from commcheck._guard.intercept import install

        commcheck.guard(strict=True)
        pair = dist.new_group([1, 2])
        dist.barrier()
        if rank == 0:
            return None
        guard = install._guard
        wait_for(lambda: not guard.exchange.spans_hosts())
        guard.exchange.agreed = lambda entry, seconds=0: seconds and pytest.fail("it was held")
        dist.all_reduce(total := torch.ones(1), group=pair)
        return total.item()

    assert launch(run, 3, hosts=3, store="rank0") == [None, 2, 2]


def test_a_fault_that_no_call_raises_fails_the_test():
    def run(rank):
        commcheck.guard()
        dist.all_reduce(torch.ones(1, dtype=[torch.int32, torch.float32][rank]))

    with pytest.raises(RanksFailed, match=r"status 1|MismatchError"):
        launch(run, 2, hosts=2)


@features.needs(hasattr(torch.jit, "trace"), "tracer")
def test_a_traced_call_leaves_a_record_that_can_be_sent():
    def run(rank):
        commcheck.guard()
        with contextlib.suppress(RuntimeError):  # the tracer does not know process groups
            torch.jit.trace(lambda values: dist.broadcast(values, 0) or values, torch.ones(2))
        dist.destroy_process_group()
        return "destroyed"

    assert launch(run, 2) == ["destroyed"] * 2


def test_a_destroyed_default_group_frees_its_guard(tmp_path):
    def run(rank):
        from commcheck._guard.intercept import install

        commcheck.guard()
        journals = []
        for life in range(2):
            dist.init_process_group("gloo", f"file://{tmp_path}/{life}", rank=rank, world_size=2)
            dist.all_reduce(torch.ones(1))
            journals.append(weakref.ref(install._guard.journal))
            dist.destroy_process_group()
        wait_for(lambda: gc.collect() >= 0 and journals[0]() is None)

    launch(run, 2, init=False, timeout=30)
