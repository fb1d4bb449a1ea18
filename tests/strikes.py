"""Faults that a rank inflicts on itself at a chosen point inside a checked call."""

import ctypes
import os
import signal
import threading
import time
from pathlib import Path

from commcheck._comm import Call

KILL, STOP = signal.SIGKILL, signal.SIGSTOP


def strike(signal_number):
    os.kill(os.getpid(), signal_number)
    time.sleep(60)  # the signal may be on its way to another thread


def in_transfer(action):
    """Runs `action` when this rank's next transfer has begun to move."""
    move = Call.move

    def struck(call, part, done):
        Call.move = move
        done(0.001)
        action()
        move(call, part, done)

    Call.move = struck


def after(seconds, action, *arguments):
    timer = threading.Timer(seconds, action, arguments)
    timer.daemon = True
    timer.start()


def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def segments():
    """commcheck's shared memory in this process, writable."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/shm/commcheck-" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            yield memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
