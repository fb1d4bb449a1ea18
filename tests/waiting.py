"""Waiting for what another process does."""

import time

import psutil

_DEADLINE = 120


def wait_for(condition):
    deadline = time.monotonic() + _DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
