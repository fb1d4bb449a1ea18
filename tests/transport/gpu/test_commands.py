"""commcheck-bench and doctor on NCCL. Each rank starts the command, as a launcher would."""

import json
import subprocess
import sys

from settings import NCCL_PAIR, on

BENCH = ["bench", "--backend=nccl", "-b", "8", "-e", "1M", "-f", "512", "-n", "3"]


def command(*arguments, prelude=""):
    program = (
        f"import sys; from commcheck._cli.main import main\n{prelude}\nsys.exit(main(sys.argv[1:]))"
    )
    line = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=120)


def after_all_reduce(statement):
    return f"""
import os, torch.distributed as dist
plain = dist.all_reduce
def all_reduce(tensor, *arguments):
    plain(tensor, *arguments)
    {statement}
dist.all_reduce = all_reduce"""


def blamed(report):
    return [(each["kind"], each["ranks"]) for each in json.loads(report.read_text())["findings"]]


@on(NCCL_PAIR, init=False, timeout=150)
def test_bench_verifies_every_collective(rank, setting, tmp_path):
    done = command(*BENCH, "--collective", "all", "--pairs", "-J", report := tmp_path / "r.json")
    assert done.returncode == 0, done.stdout + done.stderr
    if rank == 0:
        assert "nccl" in done.stdout and "HEALTHY" in done.stdout
        assert len({each["collective"] for each in json.loads(report.read_text())["results"]}) == 11


@on(NCCL_PAIR, init=False, timeout=150)
def test_bench_finds_a_wrong_element_on_the_gpu(rank, setting, tmp_path):
    prelude = after_all_reduce("tensor[-1:] += 1") if rank == 1 else ""
    report = tmp_path / "r.json"
    done = command(*BENCH, "--collective", "all_reduce", "-J", report, prelude=prelude)
    assert done.returncode == 1, done.stdout + done.stderr
    assert rank == 1 or blamed(report) == [("wrong_data", [1])]


@on(NCCL_PAIR, init=False, timeout=150)
def test_bench_names_a_rank_that_dies(rank, setting, tmp_path):
    prelude = after_all_reduce("os.kill(os.getpid(), 9)") if rank == 1 else ""
    report = tmp_path / "r.json"
    # Unlike Gloo, NCCL raises no error, so it takes the time-out.
    done = command(*BENCH, "--collective", "all_reduce", "-T", 20, "-J", report, prelude=prelude)
    assert done.returncode == (-9 if rank else 1), done.stdout + done.stderr
    assert rank == 1 or blamed(report) == [("missing_rank", [1])]


@on(NCCL_PAIR, init=False, timeout=150)
def test_doctor_passes_on_healthy_gpus(rank, setting, tmp_path):
    done = command("doctor", "--backend=nccl", "--json", "--dir", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    if rank == 0:
        report = json.loads(done.stdout)
        assert (report["backend"], report["collectives"]) == ("nccl", "passed")
