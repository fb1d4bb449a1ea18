"""Facts about processes: who this one is, what it is doing, and whether another still runs."""

import contextlib
import functools
import os
import socket
import sys
import sysconfig
import threading
import time
import traceback
import uuid
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from commcheck import _settings
from commcheck._wording import clip, name_exception

PACKAGE = str(Path(__file__).parents[1]) + os.sep

RUNNING, STOPPED, DEAD = "running", "stopped", "dead"

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLUMBING = {"_call_impl", "_wrapped_call_impl", "wrapper", "inner", "decorate_context"}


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
    label = _settings.host_id()
    host = clip(f"{name} ({label})" if label and label != name else name, 100)
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    return Identity(host, pid, machine, started, max(started, since), uptime(), restart)


def memory_domain() -> str:
    """Equal for processes that are worth trying to share a segment between."""
    try:
        shm = os.stat("/dev/shm")
        return _digest(boot_id(), shm.st_dev, shm.st_ino, os.geteuid(), _settings.host_id())
    except OSError:
        return uuid.uuid4().hex


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@functools.lru_cache(maxsize=1024)
def name_site(filename: str, line: int | None) -> bytes:
    """`train.py:40`; nothing for commcheck's own lines."""
    if filename.startswith(PACKAGE) or filename == contextlib.__file__:
        return b""
    return clip(f"{os.path.basename(filename)}:{line}", 120).encode()


def call_site(frame: FrameType | None) -> bytes:
    while frame is not None:
        if site := name_site(frame.f_code.co_filename, frame.f_lineno):
            return site
        frame = frame.f_back
    return b"?"


def public_call_site() -> bytes:
    """Where the public function was called whose helper asks. Frames left alone cost nothing."""
    try:
        frame = sys._getframe(3)
    except ValueError:  # called from C, as by atexit
        return b"?"
    return name_site(frame.f_code.co_filename, frame.f_lineno) or call_site(frame)


def live_stack(thread: int | None = None) -> str:
    """`train.py:88 validate > model.py:212 forward`, for a thread or else the main one."""
    frames = sys._current_frames()
    top = frames.get(thread or 0) or frames.get(threading.main_thread().ident or 0)
    steps = [
        (is_users(code.co_filename), f"{os.path.basename(code.co_filename)}:{line} {code.co_name}")
        for frame, line in (reversed(list(traceback.walk_stack(top))) if top else ())
        if not (code := frame.f_code).co_filename.startswith(("<frozen", PACKAGE))
        and (is_users(code.co_filename) or code.co_name not in _PLUMBING)
    ]
    # They include this frame. The cycle would keep every thread's locals, and so a destroyed group.
    del frames, top
    if thread and not any(users for users, _ in steps):
        return live_stack()  # an idle thread of a pool says nothing
    # The user's last few lines, and both ends of what a library is doing for the last of them.
    depth = max((place + 1 for place, (users, _) in enumerate(steps) if users), default=0)
    own = [text for users, text in steps if users][-5:]
    below = [text for _, text in steps[depth:]]
    return clip(" > ".join(own + ([*below[:2], "...", *below[-3:]] if below[6:] else below)), 600)


def name_departure(verb: str) -> str:
    """`verb`, with the exception that is ending this process, if any."""
    error = sys.exc_info()[1] or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        error = error.__context__
    if error is None:
        return verb
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((f for f in reversed(frames) if is_users(f.filename)), None)
    site = f" at {name_site(frame.filename, frame.lineno).decode()}" if frame else ""
    return f"{verb} with {name_exception(error)}{site}"


def users_traceback(error: BaseException) -> str:
    """The frames of an exception that are not commcheck's."""
    frames = traceback.extract_tb(error.__traceback__)
    kept = [frame for frame in frames if not frame.filename.startswith(PACKAGE)]
    return "".join(
        f'  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}\n'
        for frame in kept[-8:]
    )


def is_users(filename: str) -> bool:
    return (
        not filename.startswith((*_LIBRARIES, PACKAGE, "<frozen")) and "-packages/" not in filename
    )


def _stat(pid: int) -> tuple[str, float]:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return fields[0].decode(), int(fields[19]) / os.sysconf("SC_CLK_TCK")


def _digest(*parts: object) -> str:
    return uuid.uuid5(uuid.NAMESPACE_OID, ascii(parts)).hex[:16]
