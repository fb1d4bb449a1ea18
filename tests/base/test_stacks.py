"""Reading the stack of a thread that runs on."""

import subprocess
import sys

# The collector starts at every allocation, and lets the other thread return from its frames.
RACE = """
import gc, threading, time
from commcheck._base import stacks

def descend(depth):
    return descend(depth - 1) if depth else time.sleep(0)

def work():
    while not done:
        descend(400)
        time.sleep(0)

done, reader = False, threading.get_ident()
(thread := threading.Thread(target=work)).start()
gc.callbacks.append(lambda *_: threading.get_ident() == reader and time.sleep(1e-5))
gc.set_threshold(1, 10**9, 10**9)
try:
    for _ in range(300):
        frame = stacks.frame_of(thread.ident)
        while frame:
            assert frame.f_code.co_name and frame.f_lineno != -1
            last, frame = frame, frame.f_back
finally:
    done = True
assert gc.isenabled()
gc.disable()
assert stacks.main_frame() and not gc.isenabled()
"""


def test_a_collection_while_a_stack_is_read_neither_crashes_nor_hangs():
    assert subprocess.run([sys.executable, "-c", RACE], timeout=60).returncode == 0
