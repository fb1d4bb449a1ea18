"""Each fault is reported with its rank and cause, on one host and on a host a rank."""

import contextlib
import functools
import gc
import os
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

import commcheck
import netns
from commcheck.testing import RanksFailed
from commcheck.testing._launch import launch
from guard.faults import FAULTS, SIZE
from guard.helpers import caught, start_guard
from waiting import has_ended, wait_for

FLEETING = [
    name
    for name, fault in FAULTS.items()
    if not fault.lasting and fault.needs != "warning" and "any_source" not in name
]


@pytest.mark.parametrize("hosts", [1, SIZE])
def test_strict_mode_raises_one_error_on_all_ranks_and_spares_the_group(hosts):
    def run(rank):
        commcheck.guard(strict=True, data=True)
        errors = {}
        for name in FLEETING:
            errors[name] = caught(FAULTS[name].program, rank)
            dist.all_reduce(one := torch.ones(1))
            assert one == SIZE
        return errors

    results = launch(run, SIZE, hosts=hosts)
    for name in FLEETING:
        errors = [each[name] for each in results[: 2 if "message" in name else SIZE]]
        assert len({str(error) for error in errors}) == 1, errors
        error = errors[0]
        assert type(error).__name__ == FAULTS[name].error
        assert re.search(FAULTS[name].cause, str(error)), error
        assert (error.ranks, error.group_usable) == ((1,), True)
        assert re.search(r"(?s) at faults.py:\d+\n.*Last collectives", str(error))


def run_unmodified(program, capsys, mode=None, **options):
    """The log of a job whose ranks let errors pass. Ranks may be ended by force."""

    def run(rank):
        start_guard(**mode or {})
        dist.barrier()
        try:
            program(rank)
        except RuntimeError as error:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)

    launch(run, SIZE, may_die=range(SIZE), **options)
    return re.sub(r"(?m)^\[rank \d\] ", "", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "hosts", "store"),
    [
        ("other_root", 1, "agent"),
        ("other_operation", 3, "file"),
        ("other_dtype", 3, "rank0"),  # no call fails: it is found at exit
        ("short_buffer", 3, "agent"),  # Gloo aborts the rank
        ("split_sizes", 2, "agent"),
        ("short_message", 3, "agent"),
        ("short_message_from_any_source", 1, "agent"),
        ("column_view", 1, "agent"),
        ("group_order", 1, "agent"),  # ranks are blocked in C++
        ("extra_training_step", 2, "agent"),
        ("crossed_calls", 1, "agent"),
        ("crossed_calls", 3, "agent"),
        ("killed_rank", 3, "agent"),
        ("early_exit", 1, "agent"),
    ],
)
def test_default_mode(name, hosts, store, capsys):
    fault = FAULTS[name]
    log = run_unmodified(fault.program, capsys, hosts=hosts, store=store, preload=["torch._dynamo"])
    assert re.search(fault.cause, log), log
    assert (f"{fault.error}: " in log) == (fault.needs != "warning"), log


@pytest.mark.parametrize("strict", [False, True])
def test_a_stuck_rank_is_shown_with_its_stack(strict, monkeypatch):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", "0.5")

    def run(rank):
        start_guard(strict=strict)
        dist.barrier(async_op=True).wait()
        return caught(FAULTS["stuck_rank"].program, rank)

    first, _, last = launch(run, SIZE, abandon=[1])
    assert isinstance(first, commcheck.MissingRankError)
    assert (first.ranks, first.group_usable) == (last.ranks, last.group_usable) == ((1,), False)
    assert re.search(FAULTS["stuck_rank"].cause, str(first)), first


def test_the_host_of_the_store_leaves_while_others_wait(capsys):
    log = run_unmodified(lambda rank: rank and dist.barrier(), capsys, store="rank0")
    assert re.search("(?s)MissingRankError: barrier.*rank 0.*destroyed its process group", log), log


def test_nan_is_a_warning_on_its_first_rank_only(capsys):
    def spread(rank):
        values = torch.tensor([torch.nan if rank == 1 else 1.0])
        dist.all_reduce(values)
        dist.all_reduce(values)

    log = run_unmodified(spread, capsys, {"data": True})
    assert set(re.findall(r"rank (\d) feeds NaN", log)) == {"1"}
    assert "Error" not in log


def test_a_layout_that_all_ranks_share():
    def run(rank):
        start_guard()
        return caught(dist.all_reduce, torch.ones(4, 2)[:, 0])

    for error in launch(run, 2):
        assert error.ranks == (0, 1)
        assert "strides (2,)" in str(error)


@pytest.mark.parametrize("late", [0, 1])
def test_a_checked_call_against_a_plain_one(late, job):
    def run(rank):
        assert commcheck.safe_broadcast_str("in step") == "in step"
        if rank == late:
            job.await_log(r"still waiting: \w*barrier|barrier .* waited")
        return caught(dist.barrier if rank else commcheck.safe_barrier)

    for error in job.run(run, warn_after=0.1):
        assert isinstance(error, commcheck.MismatchError)
        assert "safe_barrier()" in str(error)


def test_a_fault_that_another_thread_has_caught_is_over():
    def run(rank):
        start_guard(strict=True)
        group = dist.new_group()
        call = dist.barrier if rank else functools.partial(dist.all_reduce, torch.ones(1))
        with ThreadPoolExecutor() as pool:
            error = pool.submit(caught, lambda: call(group=group)).result()
        dist.barrier()
        return str(error)

    assert all("rank 1 disagrees on the operation" in text for text in launch(run, 2))


def test_a_call_that_one_rank_s_backend_refuses(capsys):
    def gather(rank):
        dist.all_gather([torch.zeros(2 + (rank == 1)) for _ in range(SIZE)], torch.ones(2))

    log = run_unmodified(gather, capsys, {"strict": True})
    assert re.search(r"RuntimeError: .*invalid tensor size", log), log
    assert re.search(r"MissingRankError: all_gather \(call 2\) waited .* for rank 1", log), log


@pytest.mark.parametrize("call", ["broadcast", "send", "all_reduce", "async all_gather"])
def test_a_bit_that_flips_on_the_wire(call, tmp_path, capsys):
    with netns.Network(2) as net:
        sender, receiver = net.hosts

        def program(rank):
            values = torch.ones(4096) if rank == 0 else torch.zeros(4096)
            if call == "send":
                (dist.recv if rank else dist.send)(values, 1 - rank)
            elif call == "broadcast":
                dist.broadcast(values, 0)
            elif call == "all_reduce":
                # Only the finished sum reads 1.0 on the wire.
                dist.all_reduce(torch.full((4096,), 0.5))
            else:
                dist.all_gather([torch.zeros(4096) for _ in "ab"], values, async_op=True).wait()
            for _ in range(200):
                dist.barrier()
                time.sleep(0.05)

        def run(rank):
            start_guard(strict=call != "async all_gather", data=True)
            (tmp_path / str(rank)).write_bytes(pickle.dumps(caught(program, rank)))

        net.flip_bit(sender, receiver)
        # Only an asynchronous call hands its result over before the check.
        used = call == "async all_gather"
        with pytest.raises(RanksFailed, match="status 1") if used else contextlib.nullcontext():
            net.run(run, 2)
        assert net.flips() == 1
    assert ("a wrong value may have been used" in capsys.readouterr().err) == used
    for error in (pickle.loads((tmp_path / rank).read_bytes()) for rank in "01"):
        assert isinstance(error, commcheck.CorruptionError)
        assert error.ranks == ((1,) if call == "all_reduce" else (0, 1))


def test_groups_of_the_same_ranks_in_crossed_order(capsys):
    def create(rank):
        if rank == 1:
            for_counts = dist.new_group()
            for_losses = dist.new_group()
        else:
            for_losses = dist.new_group()
            for_counts = dist.new_group()
        dist.barrier(for_losses if rank == 1 else for_counts)

    log = run_unmodified(create, capsys)
    assert re.search(r"warning: new_group .*rank 1 may have swapped", log), log


def test_a_known_fault_replaces_the_backend_s_lost_connection(job):
    def run(rank):
        if rank == 1:
            job.await_marks(0, 2)
        values = torch.ones(2, 2)[:, 0] if rank == 1 else torch.ones(2)
        try:
            work = dist.all_reduce(values, async_op=True)
            job.mark(rank)
            wait_for(work.is_completed)
            work.wait()
        except commcheck.MismatchError as error:
            if rank == 1:
                os._exit(1)
            return error.ranks

    first, _, last = job.run(run, SIZE, strict=True, data=True, may_die=[1])
    assert first == last == (1,)


@pytest.mark.parametrize("first_to_leave", [0, 1])
def test_a_call_that_raised_another_group_s_fault_is_over(first_to_leave, tmp_path, capsys):
    posted, raised = tmp_path / "posted", tmp_path / "raised"

    def run(rank):
        start_guard()
        dist.all_gather_object(pids := [None, None], os.getpid())
        other, pair = psutil.Process(pids[1 - rank]), dist.new_group()
        if rank == 1:
            wait_for(posted.exists)
            caught(dist.all_reduce, torch.ones(2), dist.ReduceOp.SUM, pair)
            return wait_for(raised.exists if first_to_leave else lambda: has_ended(other))
        dist.all_reduce(torch.ones(1), group=pair, async_op=True)
        unanswered = dist.all_reduce(torch.ones(1), async_op=True)
        posted.touch()
        with pytest.raises(commcheck.MismatchError, match="of group 1"):
            unanswered.wait()
        raised.touch()
        if first_to_leave:
            wait_for(lambda: has_ended(other) and unanswered.is_completed())
        dist.destroy_process_group()
        gc.collect()  # Gloo's destructor would wait for the call.

    launch(run, 2)
    assert "MissingRankError" not in capsys.readouterr().err


@pytest.mark.parametrize("hosts", [1, 2])
def test_each_rank_creates_only_its_own_group(hosts, capsys):
    def run(rank):
        start_guard()
        dist.barrier()
        with contextlib.suppress(RuntimeError):
            dist.barrier(dist.new_group([0, 1] if rank < 2 else [2, 3]))

    launch(run, 4, hosts=hosts, may_die=range(4))
    assert "new_group (call 1): ranks 2-3 create other groups" in capsys.readouterr().err


def test_an_unfinished_call_is_not_given_as_finished(monkeypatch):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", "0.5")

    def run(rank):
        start_guard()
        dist.barrier()
        if rank == 1:
            dist.irecv(torch.ones(1), 0)
            time.sleep(60)
        return caught(dist.barrier)

    assert "last finished barrier (call 1)" in str(launch(run, 2, abandon=[1])[0])
