"""Correct programs that could be mistaken for faulty ones."""

import functools
import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import commcheck
import features
import strikes
from comm.programs import forget_gloos_addresses
from commcheck import CommCheckError, safe_barrier, safe_broadcast, safe_broadcast_str
from commcheck._native import host
from commcheck._store.client import Connection
from commcheck.testing._launch import launch
from settings import ROUTES, on
from verdicts import attempt
from waiting import Flags, has_ended, wait_for

each_store = pytest.mark.parametrize("store", ["agent", "rank0", "file"])


def exchange(label, group=None):
    rank = dist.get_rank()
    assert safe_broadcast_str(f"{label} {rank}", 1, group=group) == f"{label} 1"
    assert safe_broadcast(np.full(3000, rank), group=group).sum() == 0


@each_store
@pytest.mark.parametrize("hosts", [1, 2])
def test_destroy_and_init_again(store, hosts, tmp_path):
    flags = Flags(tmp_path)

    def body(rank):
        gc.disable()  # a cycle that holds a group would keep its store's server
        address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
        for run in range(4):
            dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
            if rank == run % 2:
                flags.wait([f"waiting {run}"])
            else:
                strikes.while_waiting(functools.partial(flags.set, f"waiting {run}"))
            exchange(run)
            if store == "agent":
                forget_gloos_addresses()
            dist.destroy_process_group()
            # torch itself races with the end of the old server, or file.
            wait_for(lambda: store != "rank0" or not host.listens_on(urlsplit(address).port))
            flags.set(f"destroyed {run} {rank}")
            flags.wait([f"destroyed {run} {each}" for each in range(2)])

    launch(body, 2, hosts=hosts, store=store, init=False, timings=strikes.UNHURRIED)


@pytest.mark.parametrize("hosts", [1, 2])
def test_50_groups_leave_nothing_behind(hosts):
    def body(rank):
        gc.disable()  # nothing may wait for the collector
        store = dist.distributed_c10d._get_default_store()
        for number in range(50):
            group = dist.new_group()
            exchange(number, group)
            dist.destroy_process_group(group)
            del group
        dist.barrier()
        if features.LIST_KEYS:
            assert sum("commcheck/" in key for key in store.list_keys()) < 20
        return (
            len(list(strikes.segments())),
            len(os.listdir("/proc/self/fd")),
            threading.active_count(),
        )

    for segments, descriptors, threads in launch(
        body, 2, hosts=hosts, timeout=150, timings={"release_keys": 20}
    ):
        assert segments == 0 and descriptors < 60 and threads < 10


def test_two_jobs_on_one_host(tmp_path):
    def job(name):
        def body(rank):
            exchange(name)
            (tmp_path / name).touch()
            Flags(tmp_path).wait("ab")
            for _ in range(50):
                exchange(name)

        return launch(body, 2)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(job, "ab")) == [[None, None]] * 2


class TriesACall:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return str(attempt(safe_barrier).error)


@pytest.mark.ranks(2)
def test_forked_loader_workers_are_refused_and_disturb_nothing(rank):
    for epoch in range(2):  # before the first checked call, and after it
        for (text,) in DataLoader(TriesACall(), num_workers=2, multiprocessing_context="fork"):
            assert "DataLoader worker" in text
        exchange(epoch)


@on(*ROUTES)
def test_calls_from_other_threads(rank, setting):
    groups = [None, dist.new_group(), dist.new_group()]
    with ThreadPoolExecutor(3) as pool:
        for turn in range(5):
            list(pool.map(exchange, [turn] * 3, groups))
    exchange("main")


@pytest.mark.ranks(2)
def test_two_threads_on_one_group_are_refused(rank):
    side = dist.new_group()
    safe_barrier()
    with ThreadPoolExecutor(2) as pool:
        if rank == 0:
            calls = [pool.submit(attempt, safe_barrier) for _ in range(2)]
            wait_for(lambda: any(call.done() for call in calls))
        safe_barrier(group=side)
        if rank == 1:
            return safe_barrier()
    (error,) = filter(None, (call.result().error for call in calls))
    assert type(error) is CommCheckError and "one thread at a time" in str(error)


@on(*ROUTES)
def test_plain_collectives_in_flight(rank, setting):
    tensors = [torch.ones(200_000) for _ in range(4)]
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    exchange("meanwhile")
    for work, tensor in zip(works, tensors, strict=True):
        work.wait()
        assert (tensor == setting.size).all()


@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_rank_0_hosts_the_store_and_leaves_first(hosts, capfd):
    def body(rank):
        first = strikes.processes()[0]
        if rank:
            peek = Connection.peek
            Connection.peek = lambda *arguments: time.sleep(0.03) or peek(*arguments)
        assert commcheck.safe_broadcast_str("last") == "last"
        wait_for(lambda: rank == 0 or has_ended(first))
        dist.destroy_process_group()

    launch(body, 4, hosts=hosts, store="rank0", timings={"store_host_linger": 20})
    assert "[c10d]" not in capfd.readouterr().err.replace("[c10d] The hostname", "")


def test_a_store_that_the_program_holds_outlives_rank_0s_group():
    def body(rank):
        store, *_ = next(dist.rendezvous(os.environ["COMMCHECK_TEST_INIT_METHOD"], rank, 3))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        group = dist.new_group([1, 2])
        safe_barrier()
        if rank == 0:
            dist.destroy_process_group()
            store.set("destroyed", "")
            return store.wait(["done 1", "done 2"])
        store.wait(["destroyed"])
        assert safe_broadcast_str(str(rank), group=group) == "1"
        dist.destroy_process_group()
        store.set(f"done {rank}", "")

    launch(body, 3, hosts=3, store="rank0", init=False)
