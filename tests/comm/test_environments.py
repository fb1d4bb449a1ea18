"""A store without libuv, no new connections, and no new threads."""

import socket
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import commcheck
import features
import strikes
from commcheck import MissingRankError, safe_barrier, safe_broadcast, safe_broadcast_str
from commcheck._base import threads
from commcheck._store.client import StoreClient
from commcheck.testing._launch import launch
from strikes import UNHURRIED
from verdicts import attempt, one_verdict
from waiting import Flags, wait_for


@pytest.mark.parametrize("guarded", [False, pytest.param(True, marks=features.needs_guard)])
def test_a_server_without_libuv(guarded, tmp_path):
    def body(rank):
        if guarded:
            commcheck.guard(strict=True)
        if rank == 0:
            listener = socket.create_server(("127.0.0.1", 0))
            port = listener.getsockname()[1]
            options = {"master_listen_fd": listener.detach(), "wait_for_workers": False}
            store = dist.TCPStore("127.0.0.1", port, is_master=True, use_libuv=False, **options)
            (tmp_path / str(port)).touch()
        else:
            (path,) = wait_for(lambda: list(tmp_path.iterdir()))
            store = dist.TCPStore("127.0.0.1", int(path.name))
        dist.init_process_group("gloo", store=store, rank=rank, world_size=3)
        for _ in range(3):
            assert safe_broadcast_str(str(rank), 1, timeout=600) == "1"
            dist.all_reduce(torch.ones(1))
        if guarded:
            outcome = attempt(dist.all_reduce, torch.ones(1 + (rank == 2)))
        else:
            outcome = attempt(safe_broadcast, torch.ones(1 + (rank == 2)), timeout=600)
        store.set(f"done {rank}", "")
        if rank == 0:
            store.wait(["done 1", "done 2"])
        return outcome

    for error, _ in launch(
        body, 3, hosts=3, init=False, timings=UNHURRIED | {"wake_gloo_after": 20}
    ):
        assert (type(error), error.ranks) == (commcheck.MismatchError, (2,))


@pytest.mark.parametrize("hosts", [1, 3])
def test_a_report_needs_no_new_connection(hosts, tmp_path):
    def body(rank):
        safe_barrier()
        StoreClient._clone = lambda _: time.sleep(60)
        strikes.time_out_together(Flags(tmp_path), [1, 2])
        outcome = attempt(safe_barrier) if rank else None
        dist.barrier()
        return outcome

    results = launch(body, 3, hosts=hosts, timings=UNHURRIED)
    assert "alive" in one_verdict(results, MissingRankError, [0])


@pytest.mark.parametrize("first_call", [True, False])
def test_a_rank_that_can_start_no_thread(first_call):
    def body(rank):
        strikes.take_the_store_route()
        if not first_call:
            safe_barrier()
        if rank == 1:
            threading.stack_size(1 << 46)  # more than any process can map
            threads._MAX_IDLE = 0
            threads._idle.clear()
        outcome = attempt(safe_broadcast, np.ones(9999), timeout=600)
        threading.stack_size(0)
        dist.barrier()
        return outcome

    results = launch(body, 2, hosts=2, timings=UNHURRIED | {"answer": 0.3})
    assert "thread" in one_verdict(results, MissingRankError, [1])
