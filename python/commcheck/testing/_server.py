"""The fork server: imports torch once, then forks a supervisor for each run.

It never runs an operator, starts a thread or touches a GPU, which makes forking it safe.
"""

import contextlib
import functools
import gc
import importlib
import os
import select
import signal
import socket
import sys
import weakref
from multiprocessing.connection import Connection

from commcheck.testing import _linux
from commcheck.testing._job import RunRequest
from commcheck.testing._supervisor import supervise


def serve(control: socket.socket, caller: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # The caller's own forks may hold the socket open after it has died.
    while os.getppid() == caller:
        if not select.select([control], [], [], 0.5)[0]:
            continue
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            return
        with Connection(descriptors[0]) as connection, contextlib.suppress(EOFError, OSError):
            _start(connection.recv(), connection, control)


def _start(job: RunRequest, connection: Connection, control: socket.socket) -> None:
    sys.path[:] = job.sys_path
    for name in ("commcheck._ops", "commcheck._guard", *job.preload):
        # A rank that needs the module meets the same error, and reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # Or every rank would unregister torch's operators at its exit, which is slow.
    for finalizer in vars(weakref.finalize)["_registry"]:
        finalizer.atexit = False
    gc.freeze()  # or each rank's first full collection copies most of the heap
    main = functools.partial(_become_supervisor, job, connection, control)
    _linux.fork(main, on_parent_death=signal.SIGTERM)


def _become_supervisor(job: RunRequest, connection: Connection, control: socket.socket) -> None:
    control.close()
    supervise(job, connection)


def main() -> None:
    serve(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(0)  # tearing torch down takes half a second
