import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

PROGRAMS = str(Path(__file__).with_name("programs.py"))
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def finish(processes):
    try:
        return [(*process.communicate(timeout=150), process.returncode) for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()
                process.wait()


def start(command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=LOOPBACK | environment, **pipes)


def run_pair(name, *, apart, prefixes=((), ())):
    """Rank 0 hosts the store."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    return finish(
        [
            start(
                [*prefix, sys.executable, PROGRAMS, name],
                RANK=str(rank),
                COMMCHECK_HOST_ID=str(rank * apart),
                **job,
            )
            for rank, prefix in enumerate(prefixes)
        ]
    )


def test_torchrun_restarts():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ((out, err, status),) = finish(
        [start([*torchrun, *options, "--max-restarts=3", PROGRAMS, "restarts"])]
    )
    assert status == 0, err
    assert "rank 0 got run 3" in out and "rank 1 got run 3" in out


def test_an_uncaught_exception_is_quoted_to_the_other_ranks():
    (_, report, status), (_, _, culprit_status) = run_pair("uncaught", apart=False)
    assert (status, culprit_status) == (1, 1)
    assert "commcheck.MissingRankError: safe_barrier (call 2)" in report
    assert "exited with FileNotFoundError: weights.pt at programs.py:" in report


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="3.12 may start no thread at exit")
def test_a_crash_before_the_first_call_is_reported_at_once():
    (_, report, _), _ = run_pair("crash_before_any_call", apart=True)
    assert re.search(r"\(call 1\) waited \d(\.\d)? s for rank 1", report), report
    assert "exited with ValueError: bad config" in report


def test_a_thread_left_in_the_backend_does_not_abort_the_exit():
    (out, err, status), _ = run_pair("abandoned_transfer", apart=True)
    assert (status, out.splitlines()[-1]) == (0, "(1,)"), err


def test_a_healthy_job_with_spawned_workers_and_unequal_clocks_exits_in_silence():
    shifted = ["unshare", "--time", "--monotonic=90000", "--boottime=70000", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*shifted, "true"]).returncode:
        pytest.skip("needs root and time namespaces")
    for _, err, status in run_pair("healthy", apart=True, prefixes=((), shifted)):
        assert (status, [line for line in err.splitlines() if "hostname" not in line]) == (0, [])
