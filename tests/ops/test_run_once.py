import ctypes
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import commcheck as cc
import netns
from commcheck.testing._launch import launch
from waiting import wait_for

LIMIT = 2.0


def impatient():
    """Makes a new group whose default deadline is short, once all ranks are running."""
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=LIMIT))
    cc.safe_barrier(group=group, timeout=30)
    return group


def hold_the_gil():
    ctypes.PyDLL(None).usleep(int(1.5 * LIMIT * 1e6))
    return "done"


def download():
    raise FileNotFoundError("no such data set")


@pytest.mark.ranks(3, hosts=2)
def test_all_get_the_result_or_the_exception(rank):
    runs = []
    assert cc.run_once(lambda: runs.append(rank) or {"by": rank}, src=1) == {"by": 1}
    assert runs == [1] * (rank == 1)
    assert cc.run_once(lambda: threading.current_thread().name) == "MainThread"

    with pytest.raises(cc.RankError, match=r"(?s)no such data set.*in download") as caught:
        cc.run_once(download if rank == 2 else None, src=2)
    assert caught.value.ranks == (2,)
    assert isinstance(caught.value.__cause__, FileNotFoundError) == (rank == 2)

    for fn, text in [(7, "must be a function"), (threading.Lock, "pickle")]:
        with pytest.raises(cc.RankError, match=text):
            cc.run_once(fn)
    with pytest.raises(cc.RankError, match="already in a checked call"):
        cc.run_once(cc.safe_barrier)
    with pytest.raises(cc.MismatchError):
        cc.run_once(lambda: runs.append("twice"), src=rank)
    assert "twice" not in runs


@pytest.mark.ranks(3)
def test_fn_may_use_another_group(rank):
    pair, helpers = dist.new_group([0, 1]), dist.new_group([0, 2])

    def ask():
        return cc.safe_all_gather_object(rank, group=helpers)

    assert (ask() if rank == 2 else cc.run_once(ask, group=pair)) == [0, 2]


@pytest.mark.ranks(2)
def test_work_outlasts_the_groups_timeout_even_with_the_gil():
    group = impatient()
    assert cc.run_once(hold_the_gil, group=group) == "done"


def test_other_machines_hear_of_a_live_src_and_name_a_dead_one():
    def body(rank):
        group = impatient()
        # Rank 1 shares a machine with rank 0 and vouches for it. Rank 2 is alone on its own.
        assert cc.run_once(hold_the_gil, group=group) == "done"
        assert cc.run_once(lambda: time.sleep(1.5 * LIMIT), src=2, group=group) is None
        with pytest.raises(cc.MissingRankError) as caught:
            cc.run_once(lambda: os.kill(os.getpid(), signal.SIGKILL), src=2, group=group)
        return caught.value.ranks

    with netns.Network(2) as net:
        a, b = (host.place for host in net.hosts)
        assert launch(body, 3, places=[a, a, b], may_die=[2])[:2] == [(2,), (2,)]


@pytest.mark.parametrize(("name", "text"), [("SIGKILL", "killed"), ("SIGSTOP", "stopped")])
@pytest.mark.ranks(2, abandon=[0])
def test_a_dead_or_stopped_src_is_named(name, text):
    group = impatient() if name == "SIGSTOP" else None
    with pytest.raises(cc.MissingRankError, match=text) as caught:
        cc.run_once(lambda: os.kill(os.getpid(), signal.Signals[name]), group=group)
    assert caught.value.ranks == (0,)


@pytest.mark.ranks(2, hosts=2)
def test_an_explicit_timeout_is_a_deadline(rank, tmp_path):
    def prepare():
        wait_for((tmp_path / "gave up").exists)

    cc.safe_barrier()
    with pytest.raises(cc.MissingRankError, match="prepare") as caught:
        cc.run_once(prepare, timeout=1)
    (tmp_path / "gave up").touch()
    assert caught.value.ranks == (0,)


@pytest.mark.ranks(2)
def test_ctrl_c_in_fn_ends_the_others_wait(rank):
    with pytest.raises(cc.MissingRankError if rank else KeyboardInterrupt) as caught:
        cc.run_once(lambda: signal.raise_signal(signal.SIGINT))
    assert "KeyboardInterrupt" in repr(caught.value)


@pytest.mark.parametrize(
    "hosts", [pytest.param(n, marks=pytest.mark.ranks(2, hosts=n)) for n in (1, 2)]
)
def test_fn_destroys_the_group(hosts):
    with pytest.raises(cc.MissingRankError, match="destroyed") as caught:
        cc.run_once(dist.destroy_process_group)
    assert caught.value.ranks == (0,)


def test_without_a_process_group():
    assert cc.run_once(lambda: 5) == 5
    with pytest.raises(cc.RankError, match="no such data set"):
        cc.run_once(download)
