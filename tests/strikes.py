"""Faults that a rank inflicts on itself at a chosen point inside a checked call.

Tests give such calls no time-out. `time_out_when` brings the deadline once all is in place, so
that a rank that the machine holds up is never taken for the absent one.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch.distributed as dist

from commcheck._base import clock, hooks
from commcheck._base.timings import timings
from commcheck._comm import Call, own_call

KILL, STOP = signal.SIGKILL, signal.SIGSTOP

# Timings for tests in which no live rank stays silent. The long ones then cost nothing.
UNHURRIED = {
    "call_interval": 0.02,
    "least_round": 0.05,
    "neighbour_interval": 0.05,
    **dict.fromkeys(["answer", "store_request", "store_post", "forward_to_first_rank"], 20),
    "report": 25,
}


def set_timings(**seconds):
    for name, value in seconds.items():
        setattr(timings, name, value)


def take_the_store_route():
    """Before a group's first call, for the faults that only rounds in the store can have."""
    os.environ["COMMCHECK_LINKS"] = "0"


def processes():
    """Those of all ranks, learnt without a checked call."""
    pids = [None] * dist.get_world_size()
    dist.all_gather_object(pids, os.getpid())
    return [psutil.Process(pid) for pid in pids]


def strike(signal_number):
    os.kill(os.getpid(), signal_number)
    time.sleep(60)  # the signal may be on its way to another thread


def in_transfer(action):
    """Runs `action` when this rank's next transfer has begun to move."""
    hooks.before_call.append(lambda *_: None)  # a native call may never come to `Call.move`
    move = Call.move

    def struck(call, part, done):
        Call.move = move
        done(0.001)
        action()
        move(call, part, done)

    Call.move = struck


def while_waiting(action, condition=lambda: True):
    """Runs `action` once, when this rank next waits in a round and `condition` holds."""

    def hook():
        comm = own_call().comm
        if (comm.hosts or comm.rounds.number) and condition():
            # A removal would make the running loop skip the next hook.
            hooks.while_waiting[hooks.while_waiting.index(hook)] = lambda: None
            action()

    hooks.while_waiting.append(hook)


def flag_when_waiting(flags):
    """Sets the flag that is named after this rank."""
    while_waiting(lambda: flags.set(dist.get_rank()))


def time_out_when(condition):
    def time_out():
        call = own_call()
        call._timeout = clock.now() - call.started

    while_waiting(time_out, condition)


def time_out_together(flags, ranks, also=()):
    """This rank's call times out once all of `ranks` wait, and the flags `also` are set."""
    flag_when_waiting(flags)
    time_out_when(lambda: flags.are_set([*ranks, *also]))


def hold_the_gil(flags, name):
    """Sets the flag once no other thread can run."""
    sys.setswitchinterval(1000)
    time.sleep(0.02)  # threads that are queueing for the GIL still count the old interval
    libc = ctypes.PyDLL(None)
    libc.mkdir(bytes(flags.directory / name), 0o700)
    libc.sleep(600)


def segments():
    """commcheck's shared memory in this process, writable."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/shm/commcheck-" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            yield memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
