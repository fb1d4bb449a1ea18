import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from commcheck._native.host import Relay
from commcheck._transport.gpu.prompt_job import PromptJob

DEADLINE = 60


def result_of(work):
    job = PromptJob(work)
    assert job.wait(DEADLINE)
    return job.result()


def run_program(text):
    program = f"from commcheck._transport.gpu.prompt_job import PromptJob\n{text}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)


def test_jobs_in_a_row_share_a_thread_that_survives_their_errors():
    thread = result_of(threading.get_ident)
    with pytest.raises(SystemExit):
        result_of(sys.exit)
    assert result_of(threading.get_ident) == thread != threading.get_ident()


def test_a_blocked_job_holds_up_no_other_and_runs_once():
    released, runs = threading.Event(), []
    blocked = PromptJob(lambda: runs.append(released.wait(DEADLINE)))
    assert not blocked.wait(-1) and not blocked.wait(0.01)
    assert result_of(lambda: 7) == 7
    released.set()
    assert blocked.wait(DEADLINE)
    assert result_of(lambda: 8) == 8 and blocked.wait(0)  # also once its thread has gone on
    assert runs == [True]


def test_callers_on_several_threads_get_their_own_results():
    with ThreadPoolExecutor(4) as callers:
        results = list(callers.map(lambda n: result_of(lambda: -n), range(1000)))
    assert results == [-n for n in range(1000)]


def test_an_idle_thread_holds_no_result():
    result = weakref.ref(result_of(threading.Event))
    assert result() is None


def test_ctrl_c_before_the_hand_over_pins_no_payload():
    payload = threading.Event()
    job, held = PromptJob(payload.is_set), weakref.ref(payload)
    with mock.patch.object(Relay, "run", side_effect=KeyboardInterrupt):
        pytest.raises(KeyboardInterrupt, job.wait, DEADLINE)
    del job, payload
    gc.collect()
    assert held() is None and result_of(lambda: 7) == 7


def test_an_idle_thread_does_not_delay_the_exit():
    done = run_program("""
import time
assert PromptJob(int).wait(60)
time.sleep = print
""")
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_forked_child_has_threads_of_its_own():
    done = run_program("""
import os
assert PromptJob(int).wait(60)
if os.fork() == 0:
    os._exit(0 if PromptJob(int).wait(60) else 1)
assert os.wait()[1] == 0
""")
    assert done.returncode == 0, done.stderr


def test_a_job_that_wakes_in_native_code_does_not_abort_the_exit():
    done = run_program("""
import time
from commcheck._native.host import Relay
slow_teardown = type("Slow", (), {"__del__": lambda _, sleep=time.sleep: sleep(3)})()
job = PromptJob(eval("lambda: Relay().run(1, 2)", {"Relay": Relay}))
job.wait(0.01)
""")
    assert (done.returncode, done.stderr) == (0, b"")
