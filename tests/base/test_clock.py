"""The clock of the deadlines leaves out the time in which a process is suspended."""

import subprocess
import sys
import time

import psutil

from waiting import is_stopped, wait_for

PROGRAM = """
import os, signal, time
from commcheck._base.clock import now
from commcheck._base.threads import Future

start, real = now(), time.monotonic()
time.sleep(0.1)
assert now() - start > 0.09

def suspend():
    os.kill(os.getpid(), signal.SIGSTOP)
    time.sleep(600)

waited = now()
assert not Future(suspend).wait(1.0)
assert now() - waited >= 1.0  # the wait has gone on after the suspension
assert time.monotonic() - real - (now() - start) > 0.5
"""


def test_it_runs_while_the_process_sleeps_and_no_wait_counts_the_time_it_is_stopped():
    process = psutil.Popen([sys.executable, "-c", PROGRAM], stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: is_stopped(process) or process.poll() is not None)
        time.sleep(1.2)
        process.resume()
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
    finally:
        if process.poll() is None:
            process.kill()
