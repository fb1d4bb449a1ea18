import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

PROGRAMS = str(Path(__file__).with_name("programs.py"))
# Its workers come from a server that has imported torch, which saves eight imports.
TORCHRUN = """
import multiprocessing
from torch.distributed.run import main
multiprocessing.set_forkserver_preload(["torch.distributed.run"])
main()
"""


def run(arguments, directory, **environment):
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FLAGS": str(directory)}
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


def run_pair(name, directory, **environment):
    """Each rank's output, errors and exit status."""
    statuses = run([PROGRAMS, name, str(directory)], directory, **environment).split()
    return [
        (*((directory / f"{rank}.{kind}").read_text() for kind in ("out", "err")), int(status))
        for rank, status in enumerate(statuses)
    ]


def test_torchrun_restarts(tmp_path):
    workers = ["--nproc-per-node=2", "--max-restarts=3", "--run-path", "--start-method=forkserver"]
    store = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    out = run(["-c", TORCHRUN, *workers, *store, PROGRAMS, "restarts"], tmp_path)
    assert "rank 0 got run 3" in out and "rank 1 got run 3" in out


def test_an_uncaught_exception_is_quoted_to_the_other_ranks(tmp_path):
    (_, report, status), (_, _, culprit_status) = run_pair("uncaught", tmp_path)
    assert (status, culprit_status) == (1, 1)
    assert "commcheck.MissingRankError: safe_barrier (call 2)" in report
    assert "exited with FileNotFoundError: weights.pt at programs.py:" in report


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 may start no thread at exit")
def test_a_crash_before_the_first_call_is_reported_long_before_the_deadline(tmp_path):
    (_, report, _), _ = run_pair("crash_before_any_call", tmp_path, APART="1")
    assert re.search(r"\(call 1\) waited [\d.]+ s for rank 1", report), report
    assert "exited with ValueError: bad config" in report


def test_a_thread_left_in_the_backend_does_not_abort_the_exit(tmp_path):
    (out, err, status), _ = run_pair("abandoned_transfer", tmp_path, APART="1")
    assert (status, out.splitlines()[-1]) == (0, "(1,)"), err


def test_a_healthy_job_with_spawned_workers_and_unequal_clocks_exits_in_silence(tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--time", "true"]).returncode:
        pytest.skip("needs root and time namespaces")
    for _, err, status in run_pair("healthy", tmp_path, APART="1", SHIFT_CLOCKS="1"):
        assert (status, [line for line in err.splitlines() if "hostname" not in line]) == (0, [])
