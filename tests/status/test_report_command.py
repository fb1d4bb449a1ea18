"""The files that a job leaves, and what `commcheck report` makes of them."""

import json
import os
import pickle
import random
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist

import commcheck
import features
from commcheck._base import DEAD, Identity
from commcheck._cli import job_output
from commcheck._status import Certainty, Job, RankStatus, Wait, assessment, files, findings, reports
from commcheck.testing._launch import launch
from guard.helpers import Job as GuardedJob
from guard.helpers import caught, total
from guard.launching import python
from status.asking import as_json, command, files_in, root_cause
from waiting import wait_for


def run_guarded(tmp_path, body, size=2, folder="saved", **options):
    """`folder` stands in for the working directory's commcheck-reports."""
    features.require(features.GUARD, features.GUARDS_NEED)
    job = GuardedJob(tmp_path)

    def main(rank):
        reports.default_folder = str(tmp_path / folder)
        commcheck.guard()
        job.init()
        return body(rank, job)

    job.run(main, size, init=False, **options)
    return job


def test_a_stall_that_ends_leaves_nothing(tmp_path, live):
    def body(rank, job):
        if rank == 1:
            wait_for(lambda: {"rank-0.json", "rank-1.json"} < {*files_in(tmp_path / "saved")})
        total()
        wait_for(lambda: not files_in(tmp_path / "saved"))

    job = run_guarded(tmp_path, body, warn_after=0.5)
    assert "commcheck report" in job.log
    assert not (tmp_path / "saved").exists() and files_in(live) == []


def test_a_stall_survives_the_killing_of_the_job_and_the_next_job_sweeps(tmp_path, live):
    def body(rank, job):
        if rank == 1:
            wait_for(lambda: {"rank-0.json", "rank-1.json"} < {*files_in(tmp_path / "saved")})
            os.kill(job.pid(0), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        total()

    run_guarded(tmp_path, body, warn_after=0.5, may_die=[0, 1])
    (live / "notes.txt").touch()
    left = {*files_in(live)} - {"notes.txt"}
    run_guarded(tmp_path, lambda *_: wait_for(lambda: left.isdisjoint(files_in(live))))
    assert left and files_in(live) == ["notes.txt"]
    status, content = as_json("report", tmp_path / "saved")
    assert (status, content["status"], root_cause(content)) == (1, "stalled", ("stall", [1]))


def test_a_killed_ranks_last_calls_survive_it(tmp_path, live):
    def body(rank, job):
        for _ in range(200):
            total()
        if rank == 1:
            dist.barrier(async_op=True)
            os.kill(os.getpid(), signal.SIGKILL)
        caught(dist.barrier), caught(total)

    run_guarded(tmp_path, body, may_die=[1])
    shutil.rmtree(live)
    _, content = as_json("report", tmp_path / "saved")
    assert root_cause(content) == ("missing_rank", [1]) and not content["partial"]
    last = content["ranks"][1]["calls"][-1]
    assert (last["name"], last["number"]) == ("barrier", 201)


@pytest.mark.parametrize("folder", ["log/not a folder", "hung"])
def test_a_bad_file_system_does_not_harm_the_job(folder, tmp_path, live):
    def body(rank, job):
        if folder == "hung":
            os.mkdir = lambda *_: time.sleep(1000)
        return type(caught(total, None, 1 + rank)), caught(total)

    job = run_guarded(tmp_path, body, folder=folder)
    assert job.log.count("MismatchError") >= 1
    assert job.log.count("cannot be saved") == (folder != "hung")


def test_each_run_has_a_folder_if_the_variable_is_set(tmp_path, live, monkeypatch):
    monkeypatch.setenv("COMMCHECK_DIR", str(tmp_path / "saved"))

    def body(rank):
        commcheck.safe_barrier()
        findings.warn("odd", "<b>something</b> is odd", [1], wait=True)

    launch(lambda rank: commcheck.safe_barrier(), 2)
    status, content = as_json("report")
    assert (status, content["status"], content["findings"]) == (0, "healthy", [])
    launch(body, 2)
    status, content = as_json("report")
    assert (status, root_cause(content), len(content["earlier_jobs"])) == (1, ("odd", [1]), 1)
    assert len(content["findings"]) == 1 and content["status"] == "healthy"
    assert command("report")[1].partition("\n")[0].endswith(": finished, with findings")


def test_a_killed_ranks_checked_calls_survive_without_the_guard(tmp_path, live, monkeypatch):
    monkeypatch.setenv("COMMCHECK_DIR", str(tmp_path / "saved"))

    def body(rank):
        commcheck.safe_barrier()
        wait_for(lambda: "rank-1.json" in files_in(tmp_path / "saved"))
        for _ in range(100):
            commcheck.safe_broadcast_str("text")
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        caught(commcheck.safe_barrier)

    launch(body, 2, may_die=[1])
    _, content = as_json("report")
    assert root_cause(content) == ("missing_rank", [1])
    assert [call["number"] for call in content["ranks"][1]["calls"][-30:]] == [*range(72, 102)]


@features.needs(features.torchrun_lists_ended_ranks(), "summary of all ranks in torchrun")
def test_under_torchrun_the_verdict_is_logged_once_and_is_the_root_cause(tmp_path, live):
    (tmp_path / "train.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(1 + (dist.get_rank() == 2)))\n"
    )
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=3", "train.py"]
    variables = {"guard": "strict", "COMMCHECK_RUNTIME_DIR": str(live)}
    done = python(tmp_path, "-m", "torch.distributed.run", *options, **variables)
    log, summary = done.stderr.split("train.py FAILED")
    others, root = summary.split("Root Cause")
    assert [text.count("Last collectives") for text in (log, others, root)] == [1, 0, 1], log
    (saved,) = (tmp_path / "commcheck-reports").iterdir()
    found = files.read_verdict(saved / reports.VERDICT)[1][0].time
    dated = time.mktime(time.strptime(re.search(r"time +: (\S+)", root)[1], "%Y-%m-%d_%H:%M:%S"))
    assert dated > found - 4, "ranks note a fault a moment apart, and seconds are rounded down"
    assert "rank      : 2" in root and "commcheck report" in log
    assert root_cause(as_json("report", tmp_path / "commcheck-reports")[1]) == ("mismatch", [2])


@features.needs(features.torchrun_lists_ended_ranks(), "summary of all ranks in torchrun")
def test_under_torchrun_the_verdict_on_a_killed_rank_is_the_root_cause(tmp_path, live):
    (tmp_path / "train.py").write_text(
        "import os, signal, torch.distributed as dist\n"
        "signal.signal(signal.SIGTERM, lambda *_: None)\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "if dist.get_rank() == 0: os.kill(os.getpid(), signal.SIGKILL)\n"
        "signal.pause()\n"
        "dist.barrier()\n"
    )
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    variables = {"guard": "1", "COMMCHECK_RUNTIME_DIR": str(live)}
    done = python(tmp_path, "-m", "torch.distributed.run", *options, **variables)
    assert re.search("commcheck: barrier .* for rank 0", done.stderr.split("Root Cause")[1])


@pytest.mark.parametrize("then", ["dist.barrier()", "time.sleep(60)"])
@pytest.mark.parametrize("fault", ["raise KeyError", "os.kill(os.getpid(), 9)"])
def test_records_are_saved_where_torch_is_too_old_for_the_guard(fault, then, tmp_path, live):
    run_on_an_old_torch(tmp_path, live, f"if dist.get_rank() == 1: {fault}\n{then}\n")
    shutil.rmtree(live)
    status, content = as_json("report", tmp_path / "commcheck-reports")
    assert (status, root_cause(content)[1]) == (1, [1])


def test_a_healthy_job_saves_nothing_there_either(tmp_path, live):
    assert run_on_an_old_torch(tmp_path, live, "").returncode == 0
    assert not (tmp_path / "commcheck-reports").exists()


def run_on_an_old_torch(tmp_path, live, rest):
    (tmp_path / "train.py").write_text(
        "import os, time, commcheck, torch, torch.distributed as dist\n"
        + "del torch._ops.OpOverload.redispatch\n" * features.GUARD
        + "commcheck.guard()\n"
        "dist.init_process_group('gloo')\n"
        "assert commcheck._status.recorder.current.ready.wait(60)\n"
        "dist.barrier()\n" + rest
    )
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    return python(
        tmp_path, "-m", "torch.distributed.run", *options, COMMCHECK_RUNTIME_DIR=str(live)
    )


def test_the_default_folder_keeps_the_first_and_the_last_jobs(tmp_path, live):
    names = [f"20260314-092653-{999 - age:08x}" for age in range(110)]
    for age, name in enumerate(names):
        (folder := tmp_path / "saved" / name).mkdir(parents=True)
        files.write_verdict(folder / reports.VERDICT, JOB, [])
        if age in (11, 12):
            (folder / ("page.html" if age == 11 else "rank-0.json")).write_text("the user's")
        os.utime(folder, (age, age))
    (tmp_path / "saved" / "notes").mkdir()
    run_guarded(tmp_path, lambda rank, _: caught(total, None, 1 + rank))
    left = {*os.listdir(tmp_path / "saved")}
    assert left >= {*names[:10], *names[11:13], *names[-89:], "notes"} and len(left) == 103
    assert files_in(tmp_path / "saved" / names[11]) == ["page.html", reports.VERDICT]


def test_a_process_that_starts_anew_after_a_failure_keeps_one_live_record(tmp_path, live):
    def body(rank, job):
        for stage in range(3):
            try:
                raise ValueError
            except ValueError:
                dist.destroy_process_group()
            store = dist.FileStore(str(tmp_path / f"store-{stage}"), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        wait_for(lambda: len([*live.glob(f"rank{rank}-*.json")]) == 1)

    run_guarded(tmp_path, body)


JOB = Job("20260314-092653-0123abcd", 3, 1.0, "train.py")
SEQUENCE = "0-0123abcd/nccl"


def record(rank, made, waits=False, size=JOB.size):
    calls = [[SEQUENCE, n, "all_reduce", "", "train.py:9", 100.0 + n, "made"] for n in range(1, 6)]
    title, certainty = f"all_reduce (call {made})", Certainty.BLOCKED
    wait = Wait("guard", SEQUENCE, made, range(size), title, "train.py:9", 90.0, certainty)
    answer = {"calls": calls[:made], "counts": {"guard": {SEQUENCE: made}}, "time": 200.0}
    answer |= {"wait": wait.pack() if waits else None, "stack": f"train.py:{rank} main"}
    who = Identity(f"node-{rank // 8}", 100 + rank, "machine", 0.0, 0.0, 0.0, "")
    return files.record_of(rank, RankStatus(who, "running", "", True, answer))


def save(folder, *records):
    (folder / JOB.id).mkdir(parents=True, exist_ok=True)
    for each in records:
        files.write_rank(folder / JOB.id / f"rank-{each.rank}.json", files.RankFile(JOB, each, ""))


def test_folders_are_copied_together_and_a_cut_off_file_gives_a_partial_report(tmp_path, live):
    save(tmp_path / "a", record(0, 5, waits=True), record(1, 4))
    save(tmp_path / "b", record(2, 5, waits=True))
    _, content = as_json("report", tmp_path)
    assert (root_cause(content), content["partial"]) == (("stall", [1]), False)
    path = tmp_path / "b" / JOB.id / "rank-2.json"
    whole = path.read_text()
    for text, said in [(whole[:99], "cut off"), (whole.replace('n": 1', 'n": 2'), "version 2")]:
        path.write_text(text)
        status, output = command("report", tmp_path)
        assert status == 1 and "partial" in output and said in output and "for rank 1" in output
    assert command("report", tmp_path / "nothing")[0] == 2


@pytest.mark.parametrize(("written", "is_shown"), [(200.0, True), (102.5, False)])
def test_a_killed_ranks_stack_is_shown_unless_it_has_made_calls_since(written, is_shown):
    killed = record(1, 4)
    killed = killed._replace(
        time=written, status=killed.status._replace(state=DEAD, answered=False)
    )
    report = assessment.assess(JOB, {0: record(0, 5, waits=True), 1: killed}, ended=True)
    assert ("last seen in train.py:1" in report.activities[1]) == is_shown
    shown = job_output.as_json(report)["ranks"][1]
    expected = ("train.py:1 main", written) if is_shown else (None, None)
    assert (shown["stack"], shown["stack_time"]) == expected


def test_the_page_is_written_although_nobody_reads_the_output(tmp_path, live):
    save(tmp_path, record(0, 5, waits=True), record(1, 4))
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-m", "commcheck", "report", tmp_path, "--html", tmp_path / "job.html"]
    with open(writer, "w") as pipe:
        done = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"")
    page = (tmp_path / "job.html").read_text()
    assert "key made" in page and "key finished" not in page


def test_no_damage_to_a_file_ends_in_a_traceback(tmp_path, live):
    save(tmp_path, record(0, 5, waits=True), record(1, 4))
    path, rng = tmp_path / JOB.id / "rank-0.json", random.Random(0)
    whole = path.read_text()
    for _ in range(300):
        node = content = json.loads(whole)
        while True:
            key = rng.choice([*node] if isinstance(node, dict) else range(len(node)))
            if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice([None, -1, 10**30, 1e300, "\x1b[2J", [], {}, [[]], True])
        path.write_text(json.dumps(content))
        status, output = command("report", tmp_path)
        assert status == 1 and "\x1b" not in output


def test_the_flight_recorder_tells_which_calls_had_finished(tmp_path, live):
    save(tmp_path, record(0, 5), record(1, 2), record(2, 5))
    assert as_json("report", tmp_path)[1]["status"] == "unknown"
    for rank in (0, 2):
        entries = [
            {"process_group": ("0", "default_pg"), "time_created_ns": int((100.001 + n) * 1e9)}
            | {"profiling_name": "nccl:all_reduce", "state": "completed" if n < 3 else "scheduled"}
            for n in range(1, 6)
        ]
        (tmp_path / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps({"entries": entries}))
    _, content = as_json("report", tmp_path)
    assert root_cause(content) == ("stall", [1]) and content["findings"][0]["call"][1] == 3
    states = [call["state"] for call in content["ranks"][0]["calls"]]
    assert states == 2 * ["finished"] + 3 * ["unfinished"]


@features.needs(hasattr(torch._C._distributed_c10d, "_dump_fr_trace"), "Flight Recorder on Gloo")
def test_a_real_flight_recorder_dump_is_read(tmp_path, live, monkeypatch):
    monkeypatch.setenv("COMMCHECK_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "20")

    def body(rank, job):
        total(), total(), dist.barrier()
        dump = torch._C._distributed_c10d._dump_fr_trace(includeStackTraces=False)
        (tmp_path / f"comm_lib_trace_rank_{rank}").write_bytes(dump)

    run_guarded(tmp_path, body)
    assert as_json("report")[1]["ranks"][1]["calls"][0]["state"] == "finished"


def test_a_thousand_ranks_fit_one_screen():
    records = {rank: record(rank, 4 + (rank != 700), rank != 700, 1024) for rank in range(1024)}
    report = assessment.assess(JOB._replace(size=1024), records, ended=False)
    assert (report.findings[0].ranks, report.findings[0].hosts) == ([700], ["node-87"])
    assert job_output.as_text(report, brief=True).count("\n") < 24
