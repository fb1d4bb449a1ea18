"""The real commands under real launchers."""

import contextlib
import json
import os
import pty
import re
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

import netns

BIN = Path(sys.executable).parent
BENCH = BIN / "commcheck-bench"
WORK = ("--backend", "gloo", "--collective", "all_reduce", "-e", "8", "-n", "2")


def finish(process):
    output, _ = process.communicate(timeout=120)
    return process.returncode, output


def test_help_needs_no_torch(start):
    status, output = finish(
        start(sys.executable, "-X", "importtime", "-m", "commcheck", "bench", "--help")
    )
    imported = {line.split("|")[-1].strip() for line in output.splitlines()}
    assert status == 0 and "--collective" in output
    assert "argparse" in imported and "torch" not in imported


def test_torchrun_with_two_ranks_a_process(start):
    torchrun = (BIN / "torchrun", "--standalone", "--local-addr", "127.0.0.1")
    status, output = finish(start(*torchrun, "-m", "commcheck", "bench", *WORK, "-g", "2"))
    assert status == 0, output
    assert "2 ranks on 1 host" in output and "launcher: torchrun" in output


@pytest.mark.parametrize("launcher", ["MPICH", "Open MPI"])
def test_mpirun_finds_rank_0_on_another_host(start, tmp_path, launcher):
    mpirun = shutil.which(
        "mpiexec.hydra" if launcher == "MPICH" else "mpirun.openmpi",
        path=f"{BIN}:{os.environ['PATH']}",
    )
    if mpirun is None:
        pytest.skip(f"needs {launcher}")
    with netns.Network(2) as network:
        shell = tmp_path / "enter"
        cases = "".join(
            f'{host.hostname}) shift; exec {shlex.join(host.prefix)} sh -c "$*";;\n'
            for host in network.hosts
        )
        shell.write_text(f'#!/bin/sh\nexport TMPDIR={tmp_path}\ncase "$1" in\n{cases}esac\n')
        shell.chmod(0o755)
        flags = {
            "MPICH": ("-launcher", "rsh", "-launcher-exec", shell, "-hosts"),
            "Open MPI": ("--allow-run-as-root", "--mca", "plm_rsh_agent", shell, "--host"),
        }[launcher]
        command = (mpirun, *flags, "host1,host0", "-n", 2, BENCH, *WORK)
        status, output = finish(start(*network.switch.prefix, *command))
    assert status == 0, output
    assert "2 ranks on 2 hosts" in output and f"launcher: {launcher}" in output


def test_ctrl_c_on_a_terminal_keeps_the_results(start, tmp_path):
    report, page = tmp_path / "report.json", tmp_path / "page.html"
    screen, terminal = pty.openpty()
    command = (BENCH, "--nproc", 2, *WORK, "--duration", "10m", "-J", report, "--html", page)
    environment = os.environ | {"TERM": "xterm", "COMMCHECK_HOST_ID": "<b>[red]$x^$"}
    process = start(*command, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while b"all_reduce (float, sum)" not in shown:  # the progress bar
            shown += output.read(4096)
        os.killpg(process.pid, signal.SIGINT)
        while True:
            shown += output.read(4096)
    assert process.wait(60) == 130, shown
    assert b"INTERRUPTED" in shown and b"Traceback" not in shown and b"<b>[red]$x^$" in shown
    assert b"[c10d]" not in shown
    saved = json.loads(report.read_text())
    assert saved["status"] == "interrupted" and saved["results"][0]["iterations"] >= 2
    html = page.read_text()
    assert (
        "&lt;b&gt;[red]" in html
        and "<b>" not in html
        and "//" not in re.sub('base64,[^"]*', "", html)
    )
