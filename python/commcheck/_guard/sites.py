"""Where in the program a collective is made: the user's own line, and the library below it."""

import linecache
import os
import sys
import zlib
from types import FrameType
from typing import NamedTuple

from commcheck._agreement import process
from commcheck._native import guard as native
from commcheck._wording import clip

_MOST_SITES = 4096
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_PLUMBING = {"wrapper", "inner", "__call__", "_call_impl", "_wrapped_call_impl", "_fn"}


class Site(NamedTuple):
    text: str
    # Hashes of the source text of the line, and of it and its caller. Lines that read the same
    # mean the same, wherever they stand.
    label: int
    blocking: bool  # whether this is `send` or `recv`, which launch as `isend` and `irecv` do
    from_autograd: bool  # whether C++ makes the call in a backward pass, as DDP does
    frames: object = None  # keeps their code, and so its id, in use


_sites: dict[bytes, Site] = {}


def locate(depth: int) -> Site:
    """The site of the call that is `depth` frames above the caller."""
    key = native.stack_key(depth + 1, is_users)
    if not key:
        return Site("a backward pass or a callback", 0, False, True)
    site = _sites.get(key)
    if site is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        frames = [sys._getframe(depth + 1)]
        while len(frames) < len(key) // native.BYTES_PER_FRAME and frames[-1].f_back:
            frames.append(frames[-1].f_back)
        site = _sites[key] = _describe(frames)
    return site


class _UsersFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        if len(self) >= _MOST_SITES:
            self.clear()
        generated = "torchinductor_" in filename or filename.startswith("<eval_with_key>")
        torch = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep  # maybe a checkout
        users = process.is_users(filename) and not generated and not filename.startswith(torch)
        return self.setdefault(filename, users)


is_users = _UsersFiles()


def _describe(frames: list[FrameType]) -> Site:
    """`frames` runs from the innermost outwards."""
    pinned = [frame.f_code for frame in frames]
    frames = [frame for frame in frames if _package(frame) != "commcheck"] or frames
    codes = [frame.f_code for frame in frames]
    own = next((i for i, code in enumerate(codes) if is_users[code.co_filename]), None)
    if own is None:  # the program itself is an installed package
        own = next((i for i, f in enumerate(frames) if _package(f) not in _BELOW), len(frames) - 1)
    below = [frame for frame in reversed(frames[:own]) if frame.f_code.co_name not in _PLUMBING]
    names = list(dict.fromkeys(frame.f_code.co_name for frame in below))
    names = names[:1] if names[:1] == ["new_group"] else names
    in_c10d = [code.co_filename.endswith(_C10D) for code in codes]
    blocking = in_c10d[:2] == [True, True] and codes[1].co_name in ("send", "recv")

    text = f"{os.path.basename(codes[own].co_filename)}:{frames[own].f_lineno}"
    if below and not (in_c10d[0] and len(names) == 1 + blocking):
        names = ["backward"] if names[-1] == "_engine_run_backward" else names
        chain = names if len(names) <= 4 else [*names[:2], "...", names[-1]]
        text += f" ({_package(below[0])}: {' > '.join(chain)})"
    lines = [
        linecache.getline(f.f_code.co_filename, f.f_lineno or 0).strip() or str(f.f_lineno)
        for f in frames[own : own + 2]
    ]
    near, far = (zlib.crc32(ascii(facts).encode()) for facts in ([names, lines[0]], [names, lines]))
    from_autograd = codes[0].co_name == "_engine_run_backward"
    return Site(clip(text, 200), near << 32 | far, blocking, from_autograd, pinned)


_BELOW = ("torch", "commcheck", "contextlib")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
