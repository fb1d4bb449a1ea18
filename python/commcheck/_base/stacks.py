"""Reads stacks: where a call was made, and where a thread is now."""

import contextlib
import functools
import os
import sys
import sysconfig
import threading
import traceback
from pathlib import Path
from types import FrameType

from commcheck._base.errors import CommCheckError
from commcheck._base.text import clip, name_exception
from commcheck._native import host

PACKAGE = str(Path(__file__).parents[1]) + os.sep

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_PLUMBING = {"_call_impl", "_wrapped_call_impl", "wrapper", "inner", "decorate_context"}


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


def users_site(innermost: FrameType) -> str:
    """The innermost line of a stack that is the program's own."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    own = (frame for frame in frames if is_users(frame.f_code.co_filename))
    return call_site(next(own, innermost)).decode()


def frame_of(thread: int) -> FrameType | None:
    """The innermost frame of a thread, if it is alive."""
    return host.thread_frames(thread).get(thread)


def all_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread. Unlike `sys._current_frames`, it is safe to walk."""
    return host.thread_frames(None)


def main_frame() -> FrameType | None:
    return frame_of(threading.main_thread().ident or 0)


def live_stack(thread: int | None = None) -> str:
    """`train.py:88 validate > model.py:212 forward`, for a thread or else the main one."""
    top = frame_of(thread or 0) or main_frame()
    steps = [
        (is_users(code.co_filename), f"{os.path.basename(code.co_filename)}:{line} {code.co_name}")
        for frame, line in (reversed(list(traceback.walk_stack(top))) if top else ())
        if not (code := frame.f_code).co_filename.startswith(("<frozen", PACKAGE))
        and (is_users(code.co_filename) or code.co_name not in _PLUMBING)
    ]
    del top  # It may be this frame, and the cycle would keep a destroyed group.
    if thread and not any(users for users, _ in steps):
        return live_stack()  # an idle thread of a pool says nothing
    # The user's last few lines, and both ends of what a library is doing for the last of them.
    depth = max((index + 1 for index, (users, _) in enumerate(steps) if users), default=0)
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
    if isinstance(error, CommCheckError):  # all ranks have its details
        headline = str(error).partition("\n")[0]
        return f"{verb} with {type(error).__name__}: {clip(headline, 400)}{site}"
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
