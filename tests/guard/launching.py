"""Runs commands as a user's shell would."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).parent / "programs"


def run(directory, *words, guard=None, timeout=120, **variables):
    """`guard` is the value of COMMCHECK_GUARD. Ends whatever the command leaves running."""
    environment = {name: value for name, value in os.environ.items() if "COMMCHECK_" not in name}
    environment |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **variables}
    environment["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    if guard is not None:
        environment["COMMCHECK_GUARD"] = guard
    # Launchers give their ranks sessions of their own, so a process group would not hold them.
    mark = environment["TEST_COMMAND_ID"] = uuid.uuid4().hex
    # Not pipes: a rank that outlives the command would keep them open.
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        try:
            status = subprocess.call(
                words,
                cwd=directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                timeout=timeout,
            )
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _end_descendants(mark)
        out.seek(0)
        err.seek(0)
        done = subprocess.CompletedProcess(words, status, out.read(), err.read())
    assert status is not None, f"still running after {timeout} s:\n{done.stdout}{done.stderr}"
    return done


def python(directory, *words, **options):
    return run(directory, sys.executable, *words, **options)


def torchrun(directory, *arguments):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    program = [PROGRAMS / "with_ddp.py", *arguments]
    return python(directory, "-m", "torch.distributed.run", *options, *program, guard="1")


def lightning(directory, *arguments):
    return python(directory, "-m", "commcheck", "guard", PROGRAMS / "with_lightning.py", *arguments)


def _end_descendants(mark):
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TEST_COMMAND_ID") == mark:
                process.kill()


def assert_named(done, *places, error="MismatchError"):
    """The job failed with an error that shows rank r at the pattern `places[r]`."""
    output = done.stdout + done.stderr
    assert done.returncode != 0 and f"{error}: " in output, output
    for rank, place in enumerate(places):
        assert re.search(rf"rank {rank}  .*{place}", output), output
