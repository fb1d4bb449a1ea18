"""Facts about processes: who this one is, and whether another still runs."""

import os
import socket
import time
import uuid
from pathlib import Path
from typing import NamedTuple

from commcheck._base import settings
from commcheck._base.text import clip

RUNNING, STOPPED, DEAD = "running", "stopped", "dead"


class Identity(NamedTuple):
    host: str
    pid: int
    machine: str  # equal where pids and start times mean the same
    started: float  # like the next two, in seconds since that machine booted
    since: float  # when this process came to the current run: its start, or its last destroy
    noted: float
    restart: str

    def state(self, observer: "Identity") -> str | None:
        """RUNNING, STOPPED or DEAD, if `observer`, which is this process, can see it."""
        if self.machine != observer.machine:
            return None
        try:
            os.kill(self.pid, 0)
            letter, started = _stat(self.pid)
        except ProcessLookupError:
            return DEAD
        except OSError:
            return None
        if letter in "ZX" or started != self.started:
            return DEAD
        return STOPPED if letter in "Tt" else RUNNING

    def predates(self, observer: "Identity") -> bool:
        """Whether this seems left over from before a restart. Certain only on one machine."""
        if self.machine == observer.machine:
            return self.noted < observer.since
        return self.restart != observer.restart


def uptime() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def identify(since: float) -> Identity:
    name, pid = socket.gethostname(), os.getpid()
    try:
        if os.readlink("/proc/self") != str(pid):
            raise OSError("/proc belongs to another pid namespace")
        spaces = [
            os.readlink(p)
            for p in sorted(Path("/proc/self/ns").iterdir())
            if p.name in ("pid", "time")
        ]
        machine, started = _digest(boot_id(), name, *spaces), _stat(pid)[1]
    except OSError:
        machine, started = uuid.uuid4().hex, 0.0
    label = settings.host_id()
    host = clip(f"{name} ({label})" if label and label != name else name, 100)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return Identity(host, pid, machine, started, max(started, since), uptime(), restart)


def memory_domain() -> str:
    """Equal for processes that are worth trying to share a segment between."""
    try:
        shm = os.stat("/dev/shm")
        return _digest(boot_id(), shm.st_dev, shm.st_ino, os.geteuid(), settings.host_id())
    except OSError:
        return uuid.uuid4().hex


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _stat(pid: int) -> tuple[str, float]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0].decode(), int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _digest(*parts: object) -> str:
    return uuid.uuid5(uuid.NAMESPACE_OID, ascii(parts)).hex[:16]
