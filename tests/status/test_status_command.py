"""`commcheck status` on running jobs."""

import ctypes
import functools
import os
import signal
import socket
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from commcheck._cli import status as status_command
from commcheck._comm import current_registry
from commcheck._status import Job, assessment
from commcheck._store import mailbox
from commcheck.testing._launch import launch
from status.asking import as_json, command, files_in, root_cause
from waiting import Flags, wait_for


def ask_during(tmp_path, body, size, ask, **options):
    """Runs `body(rank, flags)` until `ask` has returned, and sets the flag "asked" for it."""
    flags = Flags(tmp_path)

    def main(rank):
        (tmp_path / f"pid{rank}").write_text(str(os.getpid()))
        if "MASTER_PORT" in os.environ:
            (tmp_path / "port").write_text(os.environ["MASTER_PORT"])
        return body(rank, flags)

    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(launch, main, size, timeout=150, **options)
        try:
            return ask(flags, lambda condition: wait_for(lambda: condition() or job.done()))
        finally:
            flags.set("asked")
            job.result()


def blamed(wait, *words):
    """The first answer that names a rank."""
    seen = []

    def names_one():
        seen[:] = as_json("status", *words)
        return seen[0] == 1 and seen[1]["findings"] and seen[1]["findings"][0]["ranks"]

    wait(names_one)
    return seen[1]


def busy_elsewhere(flags):
    secret = "a value of the program"
    while not flags.are_set(["asked"]):  # A report shows only the last few of the user's frames.
        time.sleep(0.01)
    return secret


@pytest.mark.parametrize(
    ("how", "store"),
    [("guard" if features.GUARD else "watch", "agent"), ("checked", "rank0"), ("watch", "file")],
)
def test_a_stall_names_the_late_rank_with_its_stack(how, store, tmp_path, live, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "a secret of the environment")

    def body(rank, flags):
        commcheck.guard() if how == "guard" else commcheck.watch()
        call = commcheck.safe_barrier if how == "checked" else dist.barrier
        call()
        flags.set(rank)
        if rank == 1:
            busy_elsewhere(flags)
        call()

    def ask(flags, wait):
        wait(lambda: flags.are_set(range(3)))
        content = blamed(wait)
        modes = {stat.S_IMODE(path.stat().st_mode) for path in [live, *live.glob("rank*")]}
        stored = b"".join(path.read_bytes() for path in live.glob("rank*"))
        return content, command("status")[1], command("status", "--prometheus")[1], modes, stored

    content, text, metrics, modes, stored = ask_during(tmp_path, body, 3, ask, store=store)
    assert (content["status"], root_cause(content)) == ("stalled", ("stall", [1]))
    assert content["findings"][0]["hosts"] == [socket.gethostname()]
    assert "busy_elsewhere" in content["ranks"][1]["stack"]
    assert "Root cause (stall)" in text and "ranks 0, 2  waiting in" in text
    assert [line[-1] for line in metrics.split("\n") if line.startswith("commcheck_rank_bl")] == [
        *"010"
    ]
    assert modes == {0o700, 0o600}
    assert b"a value of" not in stored and b"a secret of" not in stored
    assert files_in(live) == []
    assert as_json("status")[0] == 2


def test_a_moving_job_is_asked_by_address_and_bears_malformed_questions(
    tmp_path, live, monkeypatch
):
    def body(rank, flags):
        commcheck.guard() if features.GUARD else commcheck.safe_barrier()
        watcher = current_registry().watcher
        bad = [{"id": "x" * 20_000}, {"id": "a", "leaving": [0, "x"], "within": float("nan")}]
        bad += [
            {"id": "b", "show": [1, 2]},
            {"id": "c", "keep": -1},
            {"id": "d", "guard": {"a": 1}},
        ]
        with watcher.client.connect(dedicated=False) as store:
            for question in bad:
                mailbox.send(store, watcher.mailbox, question)
        flags.set(rank)
        done = torch.zeros(1)
        while not done:
            done = torch.tensor([float(flags.are_set(["asked"]))])
            dist.all_reduce(done)
        assert not watcher.client.lost

    def ask(flags, wait):
        wait(lambda: flags.are_set(range(2)))
        monkeypatch.setenv("COMMCHECK_RUNTIME_DIR", str(tmp_path / "of another machine"))
        return as_json("status", f"127.0.0.1:{(tmp_path / 'port').read_text()}")

    status, content = ask_during(tmp_path, body, 2, ask)
    assert (status, content["status"], content["findings"]) == (0, "moving", [])
    assert all(each["answered"] for each in content["ranks"])


@pytest.mark.parametrize("guarded", [False, pytest.param(True, marks=features.needs_guard)])
@pytest.mark.parametrize("how", ["stopped", "holds the GIL"])
def test_a_silent_rank_is_named_even_if_it_hosts_the_store(how, guarded, tmp_path, live):
    os.mkfifo(pipe := tmp_path / "pipe")
    opened = os.open(pipe, os.O_RDWR)

    def body(rank, flags):
        commcheck.guard() if guarded else commcheck.safe_barrier()
        dist.barrier()
        flags.set(rank)
        if rank == 0:
            flags.wait([1])
            if how == "stopped":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                ctypes.PyDLL(None).read(os.open(pipe, os.O_RDONLY), ctypes.c_buffer(1), 1)
        dist.barrier()

    def ask(flags, wait):
        try:
            wait(lambda: flags.are_set(range(2)))
            return blamed(wait)
        finally:
            os.write(opened, b".")
            os.kill(int((tmp_path / "pid0").read_text()), signal.SIGCONT)

    content = ask_during(tmp_path, body, 2, ask, store="rank0")
    os.close(opened)
    assert root_cause(content) == ("stall", [0]) and how in content["ranks"][0]["activity"]
    assert content["ranks"][0]["calls"][-1]["name"] == ("barrier" if guarded else "safe_barrier")


def read_sample(rank, flags, samples):
    if rank == 1:
        flags.wait(["asked"])
    return samples


@features.needs_guard
@pytest.mark.parametrize("start", ["fork", "forkserver"])  # the default since Python 3.14
def test_a_stalled_data_loader_shows_its_workers_stack(start, tmp_path, live):
    def body(rank, flags):
        commcheck.guard()
        read = functools.partial(read_sample, rank, flags)
        options = {"num_workers": 1, "collate_fn": read, "multiprocessing_context": start}
        for _ in torch.utils.data.DataLoader([0], **options):
            dist.barrier()

    def ask(flags, wait):
        # Until rank 0's worker has started, that rank stands still in its loader too.
        wait(lambda: "waiting in barrier" in command("status")[1])
        wait(lambda: "read_sample" in command("status")[1])
        return blamed(wait)

    content = ask_during(tmp_path, body, 2, ask)
    assert root_cause(content) == ("stall", [1])
    assert "its DataLoader worker is in" in content["findings"][0]["message"]
    assert files_in(live) == []


def test_no_job_and_bad_addresses(live, capsys):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        status, content = as_json("status", f"127.0.0.1:{unused.getsockname()[1]}")
    assert (status, content["findings"]) == (2, []) and "refused" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        command("status", "127.0.0.1:port")
    assert "is not HOST:PORT" in capsys.readouterr().err


@features.needs_guard
def test_a_stall_in_init_process_group_is_found(tmp_path, live, monkeypatch):
    monkeypatch.setenv("COMMCHECK_WARN_AFTER", "1")

    def body(rank, flags):
        commcheck.guard()
        if rank == 1:
            busy_elsewhere(flags)
        dist.init_process_group("gloo")

    content = ask_during(tmp_path, body, 2, lambda flags, wait: blamed(wait), init=False)
    assert root_cause(content) == ("stall", [1])
    assert content["findings"][0]["message"].startswith("init_process_group waited")
    assert files_in(live) == []


def test_watching_waits_for_a_job_and_keeps_its_last_answer_on_the_screen(monkeypatch, capsys):
    report = assessment.assess(Job("20260314-092653-0123abcd", 2, 1.0, "train.py"), {}, False)
    answers = iter([None, report, None])

    def ask_jobs(address):
        if (answer := next(answers)) is None:
            raise status_command.NoSuchJob("no job")
        return [answer]

    monkeypatch.setattr(status_command, "ask_jobs", ask_jobs)
    monkeypatch.setattr(status_command, "_REFRESH", 0.0)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert status_command.main(["--watch"]) == 2
    output, errors = capsys.readouterr()
    assert report.job.id in output.rpartition("\x1b[2J")[2]
    assert "the job has ended" in errors.splitlines()[-1]


def test_watching_ends_quietly_when_nobody_reads(live):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "commcheck", "status", "--watch", "--json"]
    with open(writer, "w") as pipe:
        done = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert done.returncode == 128 + signal.SIGPIPE and b"BrokenPipe" not in done.stderr
