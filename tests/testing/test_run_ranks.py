import atexit
import dataclasses
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist

from commcheck._base.timings import timings
from commcheck.testing import DeadRank, run_ranks
from commcheck.testing._launch import _environments, launch


@dataclasses.dataclass
class Sample:
    rank: int


def total(rank, scale=1):
    value = torch.tensor((rank + 1) * scale)
    dist.all_reduce(value)
    return value.item()


def test_results_come_in_rank_order():
    def gather(rank):
        samples = [None] * 3
        dist.all_gather_object(samples, Sample(rank))  # plain pickle must find the class
        return samples[rank], torch.full((1 << 20,), rank)

    for rank, (sample, tensor) in enumerate(run_ranks(gather, 3)):
        assert sample == Sample(rank)
        assert tensor.equal(torch.full((1 << 20,), rank))


def test_a_coroutine_is_awaited():
    async def double(rank):
        return 2 * rank

    assert run_ranks(double, 2, timeout=timedelta(minutes=1)) == [0, 2]


def test_ranks_see_the_callers_present_state(tmp_path, monkeypatch):
    monkeypatch.setenv("SOON_GONE", "1")
    run_ranks(total, 1)
    monkeypatch.delenv("SOON_GONE")
    monkeypatch.setenv("JUST_SET", "é")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "just_written.py").write_text("VALUE = 7")

    def look(rank):
        from just_written import VALUE

        variables = os.getenv("SOON_GONE"), os.getenv("JUST_SET")
        return variables, os.getcwd(), VALUE, torch.get_num_threads()

    assert run_ranks(look, 1) == [((None, "é"), str(tmp_path), 7, 2)]


def test_hosts_are_blocks_of_ranks():
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "COMMCHECK_HOST_ID"
    assert run_ranks(lambda rank: " ".join(os.environ[n] for n in names), 3, hosts=2) == [
        "0 3 0 2 host-0",
        "1 3 1 2 host-0",
        "2 3 0 1 host-1",
    ]


def test_ranks_draw_different_random_numbers():
    first, second = run_ranks(
        lambda _: (random.random(), np.random.rand(), torch.rand(4).tolist()), 2
    )
    assert all(a != b for a, b in zip(first, second, strict=True))


def test_output_reaches_the_callers_streams(capsys):
    def talk(rank):
        print("hello")
        os.write(2, b"no newline")

    run_ranks(talk, 2)
    out, err = capsys.readouterr()
    assert {"[rank 0] hello", "[rank 1] hello"} <= set(out.splitlines())
    assert "[rank 1] no newline\n" in err


def test_a_rank_ends_as_a_script_does(capsys):
    def leave(rank):
        threading.Timer(0.05, print, ["thread"]).start()
        atexit.register(lambda: print("atexit", dist.is_initialized()))

    run_ranks(leave, 1)
    assert capsys.readouterr().out.endswith("[rank 0] thread\n[rank 0] atexit False\n")


def test_parallel_runs_do_not_collide():
    def run(scale):
        return run_ranks(lambda rank: total(rank, scale), 2)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [1, 2, 3])) == [[3, 3], [6, 6], [9, 9]]


@pytest.mark.parametrize(("store", "host"), [("agent", "agent"), ("rank0", 0), ("file", None)])
@pytest.mark.parametrize("init", [True, False])
def test_stores_listen_on_loopback_where_asked(store, host, init):
    def look(rank):
        assert dist.is_initialized() == init
        if not init:
            address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
            dist.init_process_group("gloo", address, rank=rank, world_size=2)
        processes = {rank: os.getpid(), "agent": os.getenv("COMMCHECK_TEST_STORE_PID")}
        listening = [
            (who, connection.laddr)
            for who, pid in processes.items()
            for connection in (psutil.Process(int(pid)).net_connections() if pid else [])
            if connection.status == psutil.CONN_LISTEN
        ]
        assert {address.ip for _, address in listening} <= {"127.0.0.1"}
        assert total(rank) == 3
        return {who for who, address in listening if str(address.port) == os.getenv("MASTER_PORT")}

    assert set.union(*launch(look, 2, store=store, init=init)) == {host} - {None}


@pytest.mark.ranks(1, group_timeout=77)
def test_group_timeout():
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    assert gloo.options._timeout == timedelta(seconds=77)


def answer_seconds(rank):
    return timings.answer  # a lambda would carry the caller's object with it


def test_timings_are_changed_in_the_ranks_of_one_run():
    assert launch(answer_seconds, 1, timings={"answer": 0.125}) == [0.125]
    assert launch(answer_seconds, 1) == [timings.answer]


def test_preload():
    assert launch(lambda rank: "colorsys" in sys.modules, 1, preload=["colorsys"]) == [True]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": 2}, TypeError, "fn must be a function"),
        ({"fn": threading.Lock().acquire}, TypeError, "cannot be sent to the ranks"),
        ({"world_size": 0}, ValueError, "world_size must be from 1 to 256"),
        ({"world_size": "2"}, TypeError, "world_size must be an int"),
        ({"hosts": 3}, ValueError, "hosts must be from 1 to 2"),
        ({"timeout": float("nan")}, ValueError, "timeout must be positive"),
        ({"timeout": None}, TypeError, "timeout must be seconds"),
        ({"backend": None}, TypeError, "backend must be a name"),
        ({"faults": [DeadRank(2)]}, ValueError, "rank of DeadRank.* from 0 to 1"),
        ({"faults": [DeadRank]}, TypeError, "faults must be"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        run_ranks(**{"fn": total, "world_size": 2, **arguments})


@pytest.mark.parametrize(("share", "gpus", "needed"), [("0", 1, 2), ("1", 0, 1)])
def test_nccl_skips_with_too_few_gpus(monkeypatch, share, gpus, needed):
    monkeypatch.setenv("COMMCHECK_TEST_SHARE_GPU", share)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(pytest.skip.Exception, match=f"needs {needed} GPU.*found {gpus}"):
        run_ranks(total, 2, backend="nccl")


def test_ranks_that_share_a_gpu_pose_as_separate_hosts():
    assert len({env["NCCL_HOSTID"] for env in _environments(2, 1, None, gpus=[0, 0])}) == 2


@pytest.mark.gpu
@pytest.mark.ranks(2, backend="nccl")
def test_nccl_ranks_have_a_gpu(rank):
    value = torch.ones(1, device="cuda")
    dist.all_reduce(value)
    assert value.item() == 2
    assert value.device.index == (0 if os.getenv("COMMCHECK_TEST_SHARE_GPU") == "1" else rank)
