import atexit
import linecache
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch.distributed as dist

from commcheck.testing import Lost, RanksFailed, RanksHung, run_ranks
from commcheck.testing._launch import _learned, launch


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_failure_shows_the_ranks_own_assertion():
    def check(rank):
        assert rank + 40 == 40
        dist.barrier()

    with pytest.raises(RanksFailed) as caught:
        run_ranks(check, 2)
    message = str(caught.value)
    assert message.startswith("rank 1 raised AssertionError: assert (1 + 40) == 40\n")
    assert "assert rank + 40 == 40" in message
    assert {rank: type(e) for rank, e in caught.value.errors.items()} == {1: AssertionError}


def test_a_failure_in_a_notebook_cell_shows_its_source(monkeypatch):
    source = "def divide(rank): return 1 / rank\n"
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(source), None, [source], "<cell 1>"))
    cell = {"__name__": "__main__"}
    exec(compile(source, "<cell 1>", "exec"), cell)
    with pytest.raises(RanksFailed, match="return 1 / rank"):
        run_ranks(cell["divide"], 1)


def test_a_hang_shows_every_stack_and_leaves_no_process(tmp_path):
    def hang(rank):
        child = subprocess.Popen(["sleep", "100"], start_new_session=True)
        store = os.environ["COMMCHECK_TEST_STORE_PID"]
        (tmp_path / str(rank)).write_text(f"{os.getpid()} {os.getppid()} {child.pid} {store}")
        if rank == 0:
            dist.barrier()  # in C++
        elif rank == 1:
            freeze()  # stopped
        time.sleep(100)  # asleep

    with pytest.raises(RanksHung, match="had not ended after 2 s") as caught:
        run_ranks(hang, 3, timeout=2)
    _, *sections = str(caught.value).split("\n\n")
    expected = [
        ("rank 0 was still running", "# in C++"),
        ("rank 1 was stopped", "# stopped"),
        ("rank 2 was still running", "# asleep"),
    ]
    for section, (title, line) in zip(sections, expected, strict=True):
        assert section.startswith(title)
        assert line in section
    for file in tmp_path.iterdir():
        rank, _supervisor, child, store = map(int, file.read_text().split())
        assert not any(map(psutil.pid_exists, [rank, child, store]))


@pytest.mark.parametrize(
    ("die", "headline"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(0), "exited with status 0"),
        (lambda: sys.exit(3), "raised SystemExit: 3"),
    ],
)
def test_a_death_is_blamed_before_the_errors_that_it_causes(die, headline):
    with pytest.raises(RanksFailed, match=f"^rank 1 {headline}\n"):
        run_ranks(lambda rank: die() if rank else dist.barrier(), 2)


def test_a_crash_at_exit_is_a_failure():
    def crash_later(rank):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        atexit.register(os.abort)

    with pytest.raises(RanksFailed, match=r"^rank 0 returned, then was killed by SIGABRT"):
        run_ranks(crash_later, 1)


def test_what_cannot_be_pickled_is_still_reported():
    def awkward(rank):
        raise ValueError("holds a lock", threading.Lock())

    with pytest.raises(RanksFailed) as caught:
        run_ranks(lambda rank: threading.Lock(), 1)
    assert "the result cannot be sent back" in str(caught.value.errors[0])
    with pytest.raises(RanksFailed, match="holds a lock") as caught:
        run_ranks(awkward, 1)
    assert "ValueError" in str(caught.value.errors[0])


def test_named_ranks_may_die_stop_or_hang():
    fates = [lambda: "fine", lambda: sys.exit(4), freeze, lambda: time.sleep(100)]
    assert launch(lambda rank: fates[rank](), 4, may_die=[0, 1, 2], abandon=[3]) == [
        "fine",
        Lost("exited with status 4"),
        Lost("was stopped by a signal"),
        Lost("was still running"),
    ]


def test_a_dead_server_is_replaced():
    [server] = run_ranks(lambda rank: psutil.Process().parent().ppid(), 1)

    def kill_server(rank):
        os.kill(server, signal.SIGKILL)
        time.sleep(100)

    with pytest.raises(RuntimeError, match="the process that starts the ranks failed"):
        run_ranks(kill_server, 1)
    _learned.clear()  # or the new server imports what every earlier test needed
    assert run_ranks(lambda rank: rank, 1) == [0]
