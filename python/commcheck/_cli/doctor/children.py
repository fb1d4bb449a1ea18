"""Runs probes in child processes, where a crash or a hang costs only that probe."""

import contextlib
import ctypes
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from commcheck._base import Deadline
from commcheck._cli.doctor.deadline import PRINT_GRACE, RunDeadline
from commcheck._cli.doctor.facts import ProbeFault

_SERVER = Path(__file__).parent / "probes" / "server.py"
_OUTPUT_BYTES = 16384
_OUTPUT_LINES = 6
_SHUTDOWN_SECONDS = 0.4
_MFD_CLOEXEC = 1


class ProbeServer:
    """An interpreter that imports `preload` once and forks for each probe."""

    def __init__(self, deadline: RunDeadline, preload: str = "") -> None:
        self.preload = preload
        self.output = _file_in_memory()
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        lifetime = int(deadline.left(PRINT_GRACE)) + 2
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-B", _SERVER, str(theirs.fileno()), str(lifetime), preload],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, name: str, /, **arguments: Any) -> "Probe":
        """Calls `run(emit, **arguments)` of `probes/NAME.py` in a new process."""
        probe = Probe(self, name)
        request = json.dumps({"name": name, "arguments": arguments}).encode()
        # If the server has died, the probe reports how.
        with self._lock, contextlib.suppress(OSError):
            socket.send_fds(self._channel, [request], [probe.events, probe.output])
        return probe

    def hang_up(self) -> None:
        """Makes the server end its probes, as it does when this process is killed."""
        with self._lock:
            self._channel.close()

    def close(self, seconds: float = _SHUTDOWN_SECONDS) -> None:
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            # A process stuck in a driver or on NFS cannot be reaped.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.1)


class Probe:
    """One run of a probe. It reports through files in memory, so nothing here can block."""

    def __init__(self, server: ProbeServer, name: str) -> None:
        self.name = name
        self.events = _file_in_memory()
        self.output = _file_in_memory()
        self._server = server

    def __del__(self) -> None:
        os.close(self.events)
        os.close(self.output)

    def facts(self) -> dict[str, Any]:
        """All that the probe has emitted so far."""
        return {key: value for key, value in self._state().items() if not key.startswith("_")}

    def done(self) -> bool:
        return "_status" in self._state() or self._server.process.poll() is not None

    def quiet_for(self) -> float:
        """Seconds since the probe last emitted; infinite if it has not started."""
        return time.monotonic() - float(self._state().get("_at", -math.inf))

    def stop(self) -> None:
        self._signal(signal.SIGKILL)

    def fault(self) -> ProbeFault | None:
        """What went wrong, taking a probe that still runs for hung. None if it ended well."""
        state = self._state()
        status = state.get("_status", self._server.process.poll())
        if status == 0 and state.get("_returned"):
            return None
        started = "_pid" in state
        output = self.output if started else self._server.output
        step = state.get("step", f"the {self.name} probe")
        if not started:
            step = f"import {self._server.preload}" if self._server.preload else "starting Python"
        if status is None:
            stack = self._stack(output)
            return ProbeFault(step=step, kind="hang", how="did not finish", output=stack)
        if "_error" in state:
            first, *rest = state["_error"].strip().splitlines()
            return ProbeFault(
                step=step, kind="error", how=f"raised {first}", output=rest[:_OUTPUT_LINES]
            )
        if status < 0:
            how = f"crashed with {_signal_name(-status)}"
        else:
            how = f"ended the process with status {status}"
        return ProbeFault(step=step, kind="crash", how=how, output=_lines(output)[-_OUTPUT_LINES:])

    def _state(self) -> dict[str, Any]:
        text = os.pread(self.events, os.fstat(self.events).st_size, 0)
        state: dict[str, Any] = {}
        for line in text.split(b"\n")[:-1]:
            state.update(json.loads(line))
        return state

    def _signal(self, number: int) -> None:
        if not self.done():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._state().get("_pid", self._server.process.pid), number)

    def _stack(self, output: int) -> list[str]:
        """The innermost frames of a hung probe, leaving out the import machinery and doctor."""
        before = os.fstat(output).st_size
        self._signal(signal.SIGUSR1)
        last = re.compile(rf'{_SERVER.name}", line \d+ in <module>')
        Deadline(0.1).poll(lambda: any(map(last.search, _lines(output, before))))
        frames = [line.strip() for line in _lines(output, before) if line.startswith("  File ")]
        ours = ("<frozen ", "importlib/__init__.py", str(_SERVER.parent))
        return [frame for frame in frames if not any(part in frame for part in ours)][:3]


def _file_in_memory() -> int:
    # conda's Python is built without os.memfd_create.
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"commcheck", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def _lines(output: int, start: int = 0) -> list[str]:
    start = max(start, os.fstat(output).st_size - _OUTPUT_BYTES)
    text = os.pread(output, _OUTPUT_BYTES, start).decode(errors="replace")
    return [line for line in text.splitlines() if line.strip()]


def _signal_name(number: int) -> str:
    names = {known.value: known.name for known in signal.Signals}
    return names.get(number, f"signal {number}")
