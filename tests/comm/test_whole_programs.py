import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import features

PROGRAMS = str(Path(__file__).with_name("programs.py"))
# Its workers come from a server that has imported torch, which saves eight imports.
TORCHRUN = """
import multiprocessing
from torch.distributed.run import main
multiprocessing.set_forkserver_preload(["torch.distributed.run"])
main()
"""


def run(arguments, directory):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FLAGS": str(directory)}
    environment["CUDA_VISIBLE_DEVICES"] = ""  # conftest.py hides them only after `pairs` has run
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen([sys.executable, *arguments], env=os.environ | environment, **pipes)
    try:
        out, err = process.communicate(timeout=150)
    finally:
        if process.poll() is None:
            for member in [*process.children(recursive=True), process]:
                member.kill()
            process.wait()
    assert process.returncode == 0, err
    return out


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each program, its two ranks' output, errors and exit status."""
    directory = tmp_path_factory.mktemp("pairs")
    names = ["uncaught", "abandoned_transfer"]
    if sys.version_info[:2] != (3, 12):
        names.append("crash_before_any_call")
    if shutil.which("unshare") and not subprocess.run(["unshare", "--time", "true"]).returncode:
        names.append("healthy")
    run([PROGRAMS, "--pairs", *names], directory)

    def read(name, rank):
        out, err, status = (directory / name / f"{rank}.{k}" for k in ("out", "err", "status"))
        return out.read_text(), err.read_text(), int(status.read_text())

    return {name: [read(name, 0), read(name, 1)] for name in names}


@features.needs(features.torchrun_can_restart(), "torchrun that can restart")
def test_torchrun_restarts(tmp_path):
    workers = ["--nproc-per-node=2", "--max-restarts=3", "--run-path", "--start-method=forkserver"]
    store = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out = run(["-c", TORCHRUN, *workers, *store, PROGRAMS, "restarts"], tmp_path)
    assert "rank 0 got run 3" in out and "rank 1 got run 3" in out


def test_an_uncaught_exception_is_quoted_to_the_other_ranks(pairs):
    (_, report, status), (_, _, culprit_status) = pairs["uncaught"]
    assert (status, culprit_status) == (1, 1)
    assert "commcheck.MissingRankError: safe_barrier (call 2)" in report
    assert "exited with FileNotFoundError: weights.pt at programs.py:" in report


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 may start no thread at exit")
def test_a_crash_before_the_first_call_is_reported_long_before_the_deadline(pairs):
    (_, report, _), _ = pairs["crash_before_any_call"]
    assert re.search(r"\(call 1\) waited [\d.]+ s for rank 1", report), report
    assert "exited with ValueError: bad config" in report


def test_a_thread_left_in_the_backend_does_not_abort_the_exit(pairs):
    (out, err, status), _ = pairs["abandoned_transfer"]
    assert (status, out.splitlines()[-1]) == (0, "(1,)"), err


def test_a_healthy_job_with_spawned_workers_and_unequal_clocks_exits_in_silence(pairs):
    if "healthy" not in pairs:
        pytest.skip("needs root and time namespaces")
    for _, err, status in pairs["healthy"]:
        assert (status, [line for line in err.splitlines() if "hostname" not in line]) == (0, [])
