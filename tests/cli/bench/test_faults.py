"""A rank that hangs, dies or never comes is named, and the results so far survive."""

import os
import signal
import time

import psutil
import pytest

from cli.bench.signals import count_time_from, touch_after
from commcheck._cli.bench.launch import watchdog

WORK = "--collective broadcast all_reduce -b 1K -e 1K -n 2"


def in_all_reduce(victim, fault, marker):
    def strike(*_):
        marker.touch()
        fault()

    def prepare(rank):
        import torch.distributed as dist

        count_time_from(watchdog, marker)
        watchdog._GRACE_SECONDS = 0.75
        if rank == victim:
            dist.all_reduce = strike

    return prepare


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang():
    time.sleep(600)


def fail():
    raise OSError("ECC error")


@pytest.mark.parametrize(
    ("fault", "kind", "evidence"),
    [
        (die, "missing_rank", "last seen in"),
        (freeze, "missing_rank", "stopped answering"),
        (hang, "stalled", "test_faults.py"),
        (fail, "error", "ECC error"),
    ],
)
def test_the_rank_at_fault_is_named(bench, fault, kind, evidence, tmp_path):
    timeout = 3600 if fault in (die, fail) else 1.5  # those two need no time-out
    run = bench(
        f"{WORK} -T {timeout}", ranks=3, prepare=in_all_reduce(1, fault, tmp_path / "struck")
    )
    assert (run.statuses[0], run.statuses[2]) == (1, 1), run.output
    assert run.blamed() == [(kind, [1])]
    assert evidence in run.outputs[0]
    assert {result["collective"] for result in run.report["results"]} == {"broadcast"}


@pytest.mark.parametrize(("fault", "hosts_store"), [(die, True), (freeze, True), (die, False)])
def test_the_others_name_rank_0(bench, fault, hosts_store, tmp_path):
    prepare = in_all_reduce(0, fault, tmp_path / "struck")
    run = bench(f"{WORK} -T 1.5", prepare=prepare, rank_0_hosts_store=hosts_store)
    assert run.statuses[1] == 1
    assert "error: rank 0 " in run.outputs[1]
    assert run.report and run.report["status"] == "incomplete"


def test_fewer_ranks_join_than_the_launcher_promised(bench, tmp_path):
    def prepare(rank):
        os.environ["WORLD_SIZE"] = "4"
        touch_after(watchdog.Watchdog, "stores", tmp_path / f"joined-{rank}")
        count_time_from(watchdog, tmp_path / "joined-0", tmp_path / "joined-1")

    run = bench(f"{WORK} -T 1", prepare=prepare)
    assert run.statuses == [1, 1]
    assert "only 2 of 4 ranks joined" in run.output and "ranks 2-3" in run.output
    assert run.blamed() == [("missing_rank", [2, 3])]
    assert (run.report["status"], run.report["results"]) == ("failed", [])


def test_two_processes_claim_one_rank(bench, tmp_path):
    def prepare(rank):
        os.environ["RANK"] = str(min(rank, 1))
        touch_after(watchdog.Watchdog, "_reject", tmp_path / "rejected")
        count_time_from(watchdog, tmp_path / "rejected")

    run = bench(f"{WORK} -T 3", ranks=3, prepare=prepare, rank_0_hosts_store=True)
    assert run.statuses == [1, 1, 1]
    assert "two processes claim rank 1" in run.output


def limit_address_space(rank):
    process = psutil.Process()
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + (1 << 30),) * 2)
    return ["-b", "256M", "-e", "256M"]


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda rank: ["-e", "100T", "-f", "2"], "does not fit in memory"),
        (limit_address_space, "does not fit in memory"),
        (lambda rank: ["-n", "7"] * (rank == 1), "rank 1 got other options"),
        (lambda rank: ["--baseline", "absent.json"], "No such file"),
    ],
)
def test_bad_usage_is_refused_on_every_rank(bench, extra, cause):
    run = bench(WORK, ranks=3, prepare=extra)
    assert run.statuses == [2, 2, 2], run.output
    assert all(cause in output for output in run.outputs), run.output
    assert run.report is None
