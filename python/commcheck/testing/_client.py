"""The caller's side: starts the fork server when first needed, and runs jobs on it."""

import atexit
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection

from commcheck._base import Deadline
from commcheck.testing._job import RankOutput, RunReport, RunRequest

# On top of a job's own deadline: importing torch on a cold, loaded machine, and starting ranks.
_SERVER_ALLOWANCE = 300
_CLEANUP_ALLOWANCE = 10


class _Server:
    def __init__(self) -> None:
        self.owner = os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._control, theirs = socket.socketpair()
        program = (
            "import sys; sys.path[:] = sys.argv[3:]; "
            "from commcheck.testing._server import main; main()"
        )
        arguments = map(str, [theirs.fileno(), self.owner, *sys.path])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-c", program, *arguments],
                env={"OMP_NUM_THREADS": "1", **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        atexit.register(self.close)

    def connect(self) -> socket.socket:
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever socket.setdefaulttimeout says
        theirs.setblocking(True)
        with theirs:
            socket.send_fds(self._control, [b"j"], [theirs.fileno()])
        return ours

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def close(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
            self._control.close()
            self._log.close()


_lock = threading.Lock()
_server: _Server | None = None


def _running_server() -> _Server:
    global _server
    with _lock:
        if _server is None or _server.owner != os.getpid() or _server.process.poll() is not None:
            _server = _Server()
        return _server


def run(job: RunRequest) -> RunReport:
    """Run the job and echo its output. However this ends, the job's processes are gone."""
    server = _running_server()
    deadline = Deadline(job.timeout + _SERVER_ALLOWANCE)
    with server.connect() as channel, Connection(os.dup(channel.fileno())) as connection:
        try:
            connection.send(job)
            while deadline.wait(connection.poll, 60):
                message = connection.recv()
                if isinstance(message, RunReport):
                    return message
                _echo(message)
            server.process.kill()
            problem = "does not answer"
        except (EOFError, ConnectionError):
            problem = "failed"
        finally:
            _hang_up(channel)
    raise RuntimeError(f"the process that starts the ranks {problem}:\n{server.log()}")


def _echo(output: RankOutput) -> None:
    stream = getattr(sys, output.stream)
    for line in output.lines:
        stream.write(f"[rank {output.rank}] {line.decode(errors='replace')}\n")
    stream.flush()


def _hang_up(channel: socket.socket) -> None:
    """Tell the supervisor to end the run, and wait until it has."""
    with contextlib.suppress(OSError):
        channel.shutdown(socket.SHUT_WR)
        channel.settimeout(_CLEANUP_ALLOWANCE)
        while channel.recv(1 << 16):
            pass
