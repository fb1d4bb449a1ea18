"""Forks a process for each probe, so that a rank imports torch only once.

It runs as a script and imports nothing of commcheck, which would change what an import trial sees.
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # the probes beside this file must not shadow real modules

import faulthandler
import importlib
import json
import os
import resource
import select
import signal
import socket
import time
import types
from functools import partial
from typing import Any

_CLEANUP_SECONDS = 0.25
_PACKAGE = "commcheck_probes"  # this directory, without the packages above it


def main(channel_fd: int, lifetime: int, preload: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    signal.alarm(lifetime)  # ends a hung import even if doctor was killed
    if preload:
        try:
            importlib.import_module(preload)
        except Exception as error:
            sys.exit(f"{type(error).__name__}: {error}")
    running: dict[int, int] = {}
    with socket.socket(fileno=channel_fd) as channel:
        while True:
            _reap(running)
            if not select.select([channel], [], [], 0.02)[0]:
                continue
            request, files, _, _ = socket.recv_fds(channel, 1 << 20, 2)
            if not request:
                _shut_down(running)
            events, output = files
            if (pid := os.fork()) == 0:
                break
            running[pid] = events
            os.close(output)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.alarm(lifetime)
    _run_probe(events, **json.loads(request))
    if preload:
        os._exit(0)  # torch takes half a second to unload


def _run_probe(events: int, name: str, arguments: dict[str, Any]) -> None:
    _emit(events, _pid=os.getpid())
    package = sys.modules[_PACKAGE] = types.ModuleType(_PACKAGE)
    package.__path__ = [os.path.dirname(__file__)]
    try:
        importlib.import_module(f"{_PACKAGE}.{name}").run(partial(_emit, events), **arguments)
    except Exception as error:
        _emit(events, _error=f"{type(error).__name__}: {error}")
        os._exit(1)
    _emit(events, _returned=True)


def _emit(events: int, /, **facts: Any) -> None:
    os.write(events, json.dumps(facts | {"_at": time.monotonic()}).encode() + b"\n")


def _reap(running: dict[int, int]) -> None:
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            events = running.pop(pid)
            _emit(events, _status=os.waitstatus_to_exitcode(status))
            os.close(events)


def _shut_down(running: dict[int, int]) -> None:
    """Ends this process group, which holds the probes and whatever they started."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    give_up = time.monotonic() + _CLEANUP_SECONDS
    while running and time.monotonic() < give_up:
        time.sleep(0.005)
        _reap(running)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
