"""MissingRankError says where each absent rank is."""

import logging
import os
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import commcheck
import strikes
from commcheck import MissingRankError, safe_barrier
from commcheck.testing._launch import launch
from verdicts import attempt, one_verdict

each_route = pytest.mark.parametrize("hosts", [1, 2, 4], ids=["one-host", "2x2", "host-a-rank"])


def dawdle():
    time.sleep(60)


@each_route
def test_absences_are_told_apart(hosts):
    def body(rank):
        side = dist.new_group([2, 3])
        pids = commcheck.safe_all_gather_object(os.getpid())
        if rank == 0:
            return attempt(safe_barrier, timeout=1, tag="x"), pids
        if rank == 1:
            strikes.hold_the_gil(60)
        if rank == 2:
            safe_barrier(group=side)
        dawdle()

    (outcome, pids), *_ = launch(body, 4, hosts=hosts, abandon=[1, 2, 3])
    text = one_verdict([outcome], MissingRankError, [1, 3], within=4)
    assert re.match(r'safe_barrier \(call 2, tag "x"\) waited 1(\.\d)? s for ranks 1, 3\n', text)
    assert f"pid {pids[1]}, alive but not answering: it holds the GIL" in text
    victim = "alive, waiting in safe_barrier (call 1) on another group, of ranks 2-3, for rank 3"
    assert f"pid {pids[2]}, {victim}" in text
    assert re.search(
        rf"pid {pids[3]}, alive; last finished call 1 at test_whereabouts.py:\d+", text
    )
    assert re.search(r"py:\d+ body > test_whereabouts.py:\d+ dawdle\n", text)
    assert text.count(socket.gethostname()) >= 3


@pytest.mark.parametrize("store", ["agent", "rank0", "file"])
def test_on_the_first_call_only_a_watched_rank_can_answer(store):
    def body(rank):
        if rank == 1:
            commcheck.watch()
        dist.barrier()
        return attempt(safe_barrier, timeout=1) if rank in (0, 3) else dawdle()

    text = one_verdict(launch(body, 4, store=store, abandon=[1, 2]), MissingRankError, [1, 2], 4)
    assert re.search(r"rank 1  .*alive; no finished call yet; now in\n.* dawdle\n", text)
    assert "rank 2  never joined" in text


def test_watch_may_come_before_the_group():
    def body(rank):
        commcheck.watch()
        dist.init_process_group("gloo")
        return dawdle() if rank else attempt(safe_barrier, timeout=2)

    assert "dawdle" in one_verdict(launch(body, 2, init=False, abandon=[1]), MissingRankError, [1])


@each_route
def test_a_slow_rank_is_logged_once_a_host_and_is_no_fault(hosts):
    def body(rank):
        os.environ["COMMCHECK_WARN_AFTER"] = "200ms"
        logged = []
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: logged.append(record.getMessage())
        logging.getLogger("commcheck").addHandler(handler)
        safe_barrier(timeout=30)
        dist.barrier()
        if rank == 3:
            time.sleep(2)
        safe_barrier()
        return [text for text in logged if "(call 2)" in text]

    first, *others = launch(body, 4, hosts=hosts)
    logs = [text for texts in others for text in texts]
    assert first  # also what another rank has logged, since many jobs show no other log
    assert min(hosts, 3) - 1 <= len(logs) <= min(hosts, 3)
    logs += first
    assert all("still waiting" in text and re.search("rank 3  .*alive", text) for text in logs)


def test_the_default_deadline_comes_before_the_groups_own():
    def body(rank):
        return dawdle() if rank else attempt(safe_barrier)

    results = launch(body, 2, group_timeout=3, abandon=[1])
    assert re.search(r"waited 2\.[7-9] s", one_verdict(results, MissingRankError, [1]))


def test_the_deadline_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("COMMCHECK_TIMEOUT", "0.3")
    results = launch(lambda rank: dawdle() if rank else attempt(safe_barrier), 2, abandon=[1])
    one_verdict(results, MissingRankError, [1], within=3.3)


@each_route
def test_a_rank_that_leaves_is_reported_at_once(hosts):
    def body(rank):
        safe_barrier()
        if rank != 2:
            outcome = attempt(safe_barrier, timeout=40)
            assert not outcome.error.group_usable
            with pytest.raises(MissingRankError, match="no more checked calls") as again:
                commcheck.safe_broadcast(torch.ones(1), timeout=40)
            assert again.value.ranks == (2,)
            return outcome
        try:
            raise KeyError("no such layer")
        except KeyError:
            dist.destroy_process_group()

    text = one_verdict(launch(body, 4, hosts=hosts), MissingRankError, [2], within=10)
    assert "destroyed its process group with KeyError: 'no such layer' at test_where" in text


@pytest.mark.parametrize("first_call", [False, True])
@each_route
def test_a_killed_rank_is_reported_long_before_the_deadline(hosts, first_call):
    def body(rank):
        commcheck.watch() if first_call else safe_barrier()
        time.sleep(0.3)
        dist.barrier()
        if rank == 1:
            time.sleep(0.3)
            strikes.strike(strikes.KILL)
        if rank == 3:
            dawdle()  # absent too, but nothing says that it is at fault
        return attempt(safe_barrier, timeout=40)

    results = launch(body, 4, hosts=hosts, may_die=[1], abandon=[3])
    assert re.search("rank 1  .*killed", one_verdict(results, MissingRankError, [1], within=5))


def test_ranks_with_incompatible_versions_say_so():
    def body(rank):
        if rank == 1:
            handshake = sys.modules["commcheck._rounds.bootstrap"]
            handshake.PROTOCOL, handshake.__version__ = 999, "9.0"
        return attempt(safe_barrier)

    text = one_verdict(launch(body, 3), commcheck.MismatchError, [1])
    assert "incompatible" in text and "commcheck 9.0" in text and commcheck.__version__ in text


def test_a_failure_that_nobody_comes_to_hear_is_logged():
    def body(rank):
        logged = threading.Event()
        handler = logging.Handler()
        handler.emit = lambda record: record.exc_info[0] is TypeError and logged.set()
        logging.getLogger("commcheck").addHandler(handler)
        if rank == 0:
            threading.Thread(target=lambda: logged.wait() and dist.barrier()).start()
        else:
            dist.barrier()
        return attempt(commcheck.safe_broadcast_str, None)

    one_verdict(launch(body, 2), commcheck.RankError, [0])


def test_the_main_thread_is_shown_once_the_calling_thread_is_idle():
    def body(rank):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(safe_barrier).result()
            return dawdle() if rank else attempt(safe_barrier, timeout=0.5)

    assert "dawdle" in one_verdict(launch(body, 2, abandon=[1]), MissingRankError, [1])
