"""Rank 0 hosts the job's store, and goes before the others."""

import gc
import os
import socket
import time

import numpy as np
import psutil
import pytest
import torch.distributed as dist

import commcheck
import strikes
from commcheck import MissingRankError, _torch, safe_barrier, safe_broadcast, safe_broadcast_str
from commcheck._comm.registry import communicator_of
from commcheck._store import StoreLost
from commcheck._store.client import Connection, StoreClient
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict
from waiting import has_ended, wait_for


def exchange(group):
    rank, leader = dist.get_rank(), dist.get_process_group_ranks(group)[0]
    assert safe_broadcast_str(str(rank), 2, group=group) == "2"
    assert (safe_broadcast(np.full(3000, rank), group=group) == leader).all()


@pytest.mark.parametrize(
    ("hosts", "earlier"),
    [(1, "none"), (4, "none"), (1, "world"), (2, "subgroup"), (2, "both"), (4, "both")],
)
def test_a_subgroup_goes_on_after_rank_0_has_exited(hosts, earlier):
    def body(rank):
        group, host = dist.new_group([1, 2, 3]), strikes.processes()[0]
        if earlier in ("world", "both"):
            safe_barrier()
        if rank and earlier in ("subgroup", "both"):
            exchange(group)
        dist.barrier()
        if rank:
            wait_for(lambda: has_ended(host))
            for _ in range(3):
                exchange(group)
            return attempt(safe_barrier, group=group, tag="odd" if rank == 3 else None)

    results = launch(body, 4, hosts=hosts, store="rank0")
    one_verdict(results, commcheck.MismatchError, [3])


def test_rank_0_is_not_held_up_and_may_serve_a_new_store_on_the_same_port(tmp_path):
    def body(rank):
        address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
        groups = [dist.new_group([1, 2]), dist.new_group([1, 2])]
        safe_barrier()
        if rank:
            exchange(groups[0])
        dist.barrier()
        if rank == 0:
            strikes.set_timings(store_host_linger=600)  # so it would hang, if it were held up
            dist.destroy_process_group()
            (tmp_path / "destroyed").touch()
        else:
            wait_for((tmp_path / "destroyed").exists)
            wait_for(lambda: accepts(address))
            for group in groups:
                exchange(group)
            dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=address, rank=rank, world_size=3)
        exchange(dist.group.WORLD)

    def accepts(address):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.rpartition(":")[2]))) == 0

    launch(body, 3, hosts=3, store="rank0")


@pytest.mark.parametrize("last_read", ["0/1/verdict", "0/2/verdict", "calls/2/verdict"])
def test_the_store_ends_when_only_one_rank_has_the_verdict(last_read):
    def body(rank):
        strikes.take_the_store_route()
        group, host = dist.new_group([1, 2]), strikes.processes()[0]
        dist.barrier()
        if rank == 0:
            time.sleep(60)
        wait = Connection.wait

        def end_store_before_reading(store, key, *options):
            value = wait(store, key, *options)
            if key.endswith(last_read) and not key.startswith("group") and not has_ended(host):
                host.kill()
                wait_for(lambda: has_ended(host))
                return store.peek(key)
            return value

        Connection.wait = end_store_before_reading
        for _ in range(3):
            assert safe_broadcast_str(str(rank), group=group) == "1"
            dist.barrier(group)  # so the rank with the verdict is in no checked call
        assert has_ended(host)

    launch(body, 3, hosts=3, store="rank0", may_die=[0])


def test_without_gloo_the_address_goes_through_the_store_before_it_ends():
    def body(rank):
        group, host = dist.new_group([1, 2]), strikes.processes()[0]
        _torch.backend_names, _torch.backend = lambda group: {"cuda": "nccl"}, None
        safe_barrier()
        if rank:
            wait_for(lambda: has_ended(host))
            assert safe_broadcast_str(str(rank), group=group) == "1"

    launch(body, 3, hosts=3, store="rank0")


@pytest.mark.parametrize("late", [1, 2])
def test_a_late_rank_is_still_named_without_the_jobs_store(late):
    limit = 0.1 if late == 1 else None

    def body(rank):
        group, host = dist.new_group([1, 2]), strikes.processes()[0]
        safe_barrier()
        if rank:
            wait_for(lambda: has_ended(host))
            strikes.time_out_when(lambda: True)  # in a round, which needs the leader's store
            outcome = None if rank == late else attempt(safe_barrier, group=group, timeout=limit)
            dist.barrier(group)
            return outcome

    one_verdict(launch(body, 3, hosts=3, store="rank0"), MissingRankError, [late])


@pytest.mark.parametrize("killed", [False, True])
def test_ranks_before_and_after_the_stores_end_raise_the_same(killed):
    def body(rank):
        host = strikes.processes()[0]
        safe_barrier()
        dist.barrier()
        if rank == 0:
            return strikes.strike(strikes.KILL) if killed else None
        if rank == 3:
            wait_for(lambda: has_ended(host))
        return attempt(safe_barrier)

    results = launch(body, 4, hosts=4, store="rank0", may_die=[0])
    assert ("killed" if killed else "destroyed") in one_verdict(results, MissingRankError, [0])


@pytest.mark.parametrize("start", ["guard", "watch"])
def test_the_server_ends_with_the_group_that_it_served(start, tmp_path):
    def body(rank):
        gc.disable()  # a cycle that holds a group would keep the server, and Gloo's old keys
        getattr(commcheck, start)()
        address = os.environ["COMMCHECK_TEST_INIT_METHOD"]
        for stage in range(3):
            dist.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
            if stage:
                dist.barrier()
            dist.destroy_process_group()
            wait_for(lambda: rank or not listens(os.getpid()))
            (tmp_path / f"{stage}-{rank}").touch()
            wait_for(lambda: len(list(tmp_path.glob(f"{stage}-*"))) == 2)  # noqa: B023

    def listens(pid):
        return any(each.status == "LISTEN" for each in psutil.Process(pid).net_connections())

    launch(body, 2, hosts=2, store="rank0", init=False)


@pytest.mark.parametrize(("hosts", "notice"), [(2, True), (4, True), (4, False)])
def test_rank_0_exits_in_the_midst_of_a_subgroups_calls(hosts, notice):
    def body(rank):
        group, host = dist.new_group([1, 2, 3]), strikes.processes()[0]
        if notice:
            safe_barrier()
        else:
            del os.environ["GLOO_SOCKET_IFNAME"]  # the leader finds its address by the store's
        if rank:
            exchange(group)
        dist.barrier()
        while rank and not safe_broadcast_str("end" * has_ended(host), group=group):
            exchange(group)

    launch(body, 4, hosts=hosts, store="rank0")


def test_the_store_ends_while_a_rank_connects_to_it():
    def body(rank):
        group, host = dist.new_group([1, 2]), strikes.processes()[0]
        dist.barrier()
        if rank == 0:
            time.sleep(60)
        clone = StoreClient._try_to_clone

        def end_store_first(client):
            if not has_ended(host):
                host.kill()
                wait_for(lambda: has_ended(host))
            return clone(client)

        if rank == 1:
            StoreClient._try_to_clone = end_store_first
        exchange(group)

    launch(body, 3, hosts=3, store="rank0", may_die=[0])


def test_a_move_that_ends_while_a_call_tries_the_old_store():
    def delay_the_move(store):
        start, old = store._start, store.watcher

        def resume():
            wait_for(lambda: not old.client.is_alive(1))
            assert start().wait(60)
            raise StoreLost("it has ended")

        store._start, store.remember, old.resume = lambda: None, lambda *_: None, resume

    def body(rank):
        group, host = dist.new_group([1, 2, 3]), strikes.processes()[0]
        if rank:
            exchange(group)
        if rank == 3:
            delay_the_move(communicator_of(group).store)
        dist.barrier()
        if rank:
            wait_for(lambda: has_ended(host))
            return attempt(safe_barrier, group=group, tag="odd" if rank == 3 else None)

    one_verdict(launch(body, 4, hosts=4, store="rank0"), commcheck.MismatchError, [3])
