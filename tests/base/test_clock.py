"""The clock of the deadlines leaves out the time in which a process is suspended."""

import signal
import subprocess
import sys
import time

PROGRAM = """
import sys, time
from commcheck._base.clock import now
start, real = now(), time.monotonic()
time.sleep(1)
print(now() - start, flush=True)
sys.stdin.readline()
print(time.monotonic() - real - (now() - start))
"""


def test_it_runs_while_the_process_sleeps_and_stands_while_it_is_stopped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], **pipes) as process:
        assert float(process.stdout.readline()) > 0.9
        process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        process.send_signal(signal.SIGCONT)
        assert float(process.communicate("\n", timeout=60)[0]) > 1.3
