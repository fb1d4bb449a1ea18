"""Waiting for what another process does."""

import time

import psutil

_DEADLINE = 120


def wait_for(condition):
    deadline = time.monotonic() + _DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Flags:
    """Events that one process sets and others wait for, as entries of a directory."""

    def __init__(self, directory):
        self.directory = directory

    def set(self, name):
        (self.directory / str(name)).touch()

    def are_set(self, names):
        return all((self.directory / str(name)).exists() for name in names)

    def wait(self, names):
        wait_for(lambda: self.are_set(names))


def is_stopped(process):
    return not has_ended(process) and process.status() == psutil.STATUS_STOPPED


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
