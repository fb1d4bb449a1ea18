"""MissingRankError says where each absent rank is."""

import logging
import os
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
import strikes
from commcheck import MissingRankError, safe_barrier
from commcheck._base import hooks
from commcheck._comm import communicator_of, own_call, registry
from commcheck._rounds import bootstrap
from commcheck.testing._launch import launch
from strikes import UNHURRIED
from verdicts import attempt, one_verdict
from waiting import Flags, wait_for

each_route = pytest.mark.parametrize("hosts", [1, 2, 4], ids=["one-host", "2x2", "host-a-rank"])


@pytest.fixture
def flags(tmp_path):
    return Flags(tmp_path)


def dawdle(flags):
    os.mkdir(f"{flags.directory}/{dist.get_rank()}")  # sets the flag without a frame of its own
    time.sleep(600)


def await_watcher():
    wait_for(lambda: registry._registry and registry._registry.watcher.registered.is_set())


def miss(flags, ranks, **options):
    """A call that times out once the flags of `ranks` are set."""
    strikes.time_out_together(flags, ranks)
    return attempt(safe_barrier, **options)


@each_route
def test_absences_are_told_apart(hosts, flags):
    def body(rank):
        side = dist.new_group([2, 3])
        pids = commcheck.safe_all_gather_object(os.getpid())
        if rank == 0:
            flags.wait(["holding", 2, 3])
            return miss(flags, [0], tag="x"), pids
        if rank == 1:
            strikes.hold_the_gil(flags, "holding")
        if rank == 2:
            strikes.flag_when_waiting(flags)
            safe_barrier(group=side)
        dawdle(flags)

    timings = UNHURRIED | {"answer": 1.0}  # which the silent rank uses up
    (outcome, pids), *_ = launch(body, 4, hosts=hosts, abandon=[1, 2, 3], timings=timings)
    text = one_verdict([outcome], MissingRankError, [1, 3])
    assert re.match(r'safe_barrier \(call 2, tag "x"\) waited [\d.]+ s for ranks 1, 3\n', text)
    assert f"pid {pids[1]}, alive but not answering: it holds the GIL" in text
    victim = "alive, waiting in safe_barrier (call 1) on another group, of ranks 2-3, for rank 3"
    assert f"pid {pids[2]}, {victim}" in text
    assert re.search(rf"pid {pids[3]}, alive; last finished call 1 at test_reports.py:\d+", text)
    assert re.search(r"py:\d+ body > test_reports.py:\d+ dawdle\n", text)
    assert text.count(socket.gethostname()) >= 3


@pytest.mark.parametrize("store", ["agent", "rank0", "file"])
def test_on_the_first_call_only_a_watched_rank_can_answer(store, flags):
    def body(rank):
        if rank == 1:
            commcheck.watch()
            await_watcher()
        return miss(flags, range(4)) if rank in (0, 3) else dawdle(flags)

    results = launch(body, 4, store=store, abandon=[1, 2], timings=UNHURRIED)
    text = one_verdict(results, MissingRankError, [1, 2])
    assert re.search(r"rank 1  .*alive; no call seen to finish; now in\n.* dawdle\n", text)
    assert "rank 2  never joined" in text


def test_watch_may_come_before_the_group(flags):
    def body(rank):
        commcheck.watch()
        dist.init_process_group("gloo")
        await_watcher()
        return dawdle(flags) if rank else miss(flags, [1])

    timings = UNHURRIED | {"watch_interval": 0.02}
    results = launch(body, 2, init=False, abandon=[1], timings=timings)
    assert "dawdle" in one_verdict(results, MissingRankError, [1])


@each_route
def test_a_slow_rank_is_logged_once_a_host_and_is_no_fault(hosts, flags):
    def body(rank):
        os.environ["COMMCHECK_WARN_AFTER"] = "50ms"
        logged = []

        def emit(record):
            if "(call 2)" in (text := record.getMessage()):
                logged.append(text)
                flags.set(rank)

        handler = logging.Handler(logging.WARNING)
        handler.emit = emit
        logging.getLogger("commcheck").addHandler(handler)
        safe_barrier()
        dist.barrier()
        if rank == 3:
            flags.wait({1: [0], 2: [0, 2], 4: [0, 1, 2]}[hosts])
        safe_barrier()
        return logged

    first, *others = launch(body, 4, hosts=hosts, timings=UNHURRIED)
    logs = [text for texts in others for text in texts]
    assert first  # also what another rank has logged, since many jobs show no other log
    assert min(hosts, 3) - 1 <= len(logs) <= min(hosts, 3)
    for text in logs + first:
        assert re.match(r"\[[-\d]+ [:\d]+\] commcheck: still waiting", text)
        assert re.search("rank 3  .*alive", text)


@pytest.mark.parametrize(("variable", "timeout"), [("", 0.27), ("0.1", 0.1)])
def test_the_deadline_is_the_environments_or_comes_before_the_groups_own(variable, timeout, flags):
    def body(rank):
        os.environ["COMMCHECK_TIMEOUT"] = variable
        if rank:
            dawdle(flags)
        features.set_timeout(timedelta(seconds=0.3))
        seen = []
        hooks.while_waiting.append(lambda: seen.append(own_call().timeout))
        outcome = attempt(safe_barrier)
        assert seen[0] == pytest.approx(timeout) and outcome.seconds >= timeout
        return outcome

    text = one_verdict(launch(body, 2, abandon=[1], timings=UNHURRIED), MissingRankError, [1])
    assert float(re.search(r"waited (\S+) s", text)[1]) >= timeout


@each_route
def test_a_rank_that_leaves_is_reported_at_once(hosts):
    def body(rank):
        safe_barrier()
        dist.barrier()
        if rank != 2:
            outcome = attempt(safe_barrier)
            assert not outcome.error.group_usable
            with pytest.raises(MissingRankError, match="no more checked calls") as again:
                commcheck.safe_broadcast(torch.ones(1))
            assert again.value.ranks == (2,)
            return outcome
        try:
            raise KeyError("no such layer")
        except KeyError:
            dist.destroy_process_group()

    text = one_verdict(launch(body, 4, hosts=hosts, timings=UNHURRIED), MissingRankError, [2])
    assert "destroyed its process group with KeyError: 'no such layer' at test_reports" in text


@pytest.mark.parametrize("first_call", [False, True])
@each_route
def test_a_killed_rank_is_reported_long_before_the_deadline(hosts, first_call, flags):
    def body(rank):
        commcheck.watch() if first_call else safe_barrier()
        await_watcher()
        if rank == 1:
            flags.wait([0, 2, 3])
            strikes.strike(strikes.KILL)
        if rank == 3:
            dawdle(flags)  # absent too, but nothing says that it is at fault
        strikes.flag_when_waiting(flags)
        return attempt(safe_barrier)

    results = launch(body, 4, hosts=hosts, may_die=[1], abandon=[3], timings=UNHURRIED)
    assert re.search("rank 1  .*killed", one_verdict(results, MissingRankError, [1]))


def test_a_rank_that_gets_sigterm_is_said_to_have_been_terminated(flags):
    def body(rank):
        safe_barrier()
        if rank:
            flags.wait([0])
            strikes.strike(signal.SIGTERM)
        strikes.flag_when_waiting(flags)
        return attempt(safe_barrier)

    timings = UNHURRIED | {"sigterm_store": 2.5, "sigterm_head_start": 0.0}
    results = launch(body, 2, may_die=[1], timings=timings)
    assert "terminated by SIGTERM" in one_verdict(results, MissingRankError, [1])


@pytest.mark.parametrize("after_a_fault", [False, True])
def test_cancelling_a_stalled_job_prints_where_each_rank_was(after_a_fault, flags, capfd):
    def body(rank):
        ranks = strikes.processes()
        if after_a_fault:
            group = dist.new_group()
            safe_barrier(group=group)
            if rank:
                communicator_of(group).leave("gave up")
            assert attempt(safe_barrier, group=group).error
        safe_barrier()
        if rank:
            dawdle(flags)
        flags.wait([1])
        strikes.while_waiting(lambda: ([each.terminate() for each in ranks], time.sleep(600)))
        safe_barrier()

    timings = UNHURRIED | {"sigterm_store": 2.5, "sigterm_stall": 0.01, "sigterm_after": 0}
    launch(body, 2, may_die=[0], abandon=[1], timings=timings)
    text = capfd.readouterr().err
    assert re.search(r"\] commcheck: ranks? \S+ terminated by SIGTERM after .* for rank 1", text)
    assert "waiting in safe_barrier (call 2)" in text and "dawdle" in text


def test_ranks_with_incompatible_versions_say_so():
    def body(rank):
        if rank == 1:
            bootstrap.PROTOCOL, bootstrap.__version__ = 999, "9.0"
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

    one_verdict(launch(body, 2, timings={"log_failure_after": 0.05}), commcheck.RankError, [0])


def test_the_main_thread_is_shown_once_the_calling_thread_is_idle(flags):
    def body(rank):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(safe_barrier).result()
            return dawdle(flags) if rank else miss(flags, [1])

    results = launch(body, 2, abandon=[1], timings=UNHURRIED)
    assert "dawdle" in one_verdict(results, MissingRankError, [1])
