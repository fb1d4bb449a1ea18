"""Default deadlines follow the backend's time-out. Gloo stands in for NCCL, by name only."""

import logging
import queue
import re
from datetime import timedelta
from logging.handlers import QueueHandler
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

import features
import strikes
from commcheck import MissingRankError, _torch, safe_barrier
from commcheck._base import clock
from commcheck._comm import own_call
from commcheck._torch import distributed
from strikes import UNHURRIED
from verdicts import attempt


def set_timeout(timeout, group):
    _torch.backend(group, "cpu").options._timeout = timeout


def pose_as_nccl():
    _torch.backend_names = distributed.backend_names = lambda group: {"cuda": "nccl"}


@features.needs(hasattr(c10d, "_add_ephemeral_timeout_for_all_pgs"), "extension of time-outs")
@pytest.mark.ranks(2, group_timeout=77)
def test_inductors_extension_counts_until_it_is_used_up(rank):
    safe_barrier()
    group = dist.group.WORLD
    c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=100))
    assert _torch.timeout_of(group) == 77
    pose_as_nccl()
    for _ in range(2):
        c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=100))
    assert (_torch.timeout_of(group), _torch.timeout_of(group, "gloo")) == (277, 77)
    with mock.patch.object(distributed, "time", mock.Mock(monotonic=lambda: 1e12)):
        assert _torch.timeout_of(group) == 277
        for _ in range(2):
            dist.barrier()
        assert _torch.timeout_of(group) == 77


@pytest.mark.ranks(2)
def test_a_call_reads_the_groups_time_out_afresh(rank):
    group = dist.new_group()
    safe_barrier(group=group)
    set_timeout(timedelta(seconds=0.05), group)
    if rank == 0:
        assert type(attempt(safe_barrier, group=group).error) is MissingRankError
    dist.barrier()


@pytest.mark.ranks(2, timings=UNHURRIED)
def test_on_nccl_a_call_reports_before_the_watchdog_and_raises_after_it(rank, monkeypatch):
    pose_as_nccl()
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "10ms")
    group, logged = dist.new_group(), queue.SimpleQueue()
    safe_barrier(group=group)
    dist.barrier()
    if rank == 0:
        handler = QueueHandler(logged)
        handler.addFilter(lambda record: "(call 2)" in record.getMessage())
        logging.getLogger("commcheck").addHandler(handler)
        set_timeout(timedelta(seconds=1000), group)

        def age(seconds):
            """Moves the call on to that time, a report at a time."""
            call = own_call()
            assert call.timeout == 1120 and call.warnings == logged.qsize()
            call.started = clock.now() - seconds

        strikes.while_waiting(lambda: age(990), lambda: logged.qsize() == 1)
        strikes.while_waiting(lambda: age(1120), lambda: logged.qsize() == 2)
        error, _ = attempt(safe_barrier, group=group)
        assert error.ranks == (1,) and re.search(r"waited 11\d\d s", str(error))
        assert all("for rank 1" in logged.get_nowait().getMessage() for _ in range(2))
    dist.barrier()
