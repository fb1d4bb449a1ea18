"""Where in the program a collective is made: the user's own line, and the library below it."""

import itertools
import linecache
import os
import re
import sys
import traceback
import zlib
from types import CodeType, FrameType
from typing import NamedTuple

from commcheck._base import clip, stacks
from commcheck._guard.model.label import OBJECT, PLACE, Label
from commcheck._native import guard as native
from commcheck._torch import frames_of_blocking_message, runs_backward
from commcheck._torch.interception import caller_of_backward

_MOST_SITES = 4096
_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_PLUMBING = {"wrapper", "inner", "__call__", "_call_impl", "_wrapped_call_impl", "_fn"}
# A function whose name has no other words only passes a call on, as `_call_strategy_hook` does.
_FILLER = re.compile(
    r"(_|advance|and|apply|call|callback|closure|context|decorate|decorator|fn|func|handle|hooks?"
    r"|impl|inner|interrupt|launch|recursively|run|stage|strategy|wrap|wrapped)+|.*wrapper|<.*>"
)
_LONGEST_CHAIN = 170


class Site(NamedTuple):
    text: str
    # Hashes of the source text of the line, and of it and its caller. Lines that read the same
    # mean the same, wherever they stand.
    label: int
    blocking: bool  # whether this is `send` or `recv`, which launch as `isend` and `irecv` do
    from_autograd: bool  # whether C++ makes the call in a backward pass, as DDP does
    frames: object = None  # keeps their code, and so its id, in use
    direct: bool = False  # whether the call comes through a function of torch.distributed
    carries: Label | None = None
    line: str = ""  # the text without what it carries

    @property
    def place(self) -> str:
        return self.line or self.text

    def carrying(self, label: Label | None) -> "Site":
        if label is None:
            return self
        in_chain = label.kind in (OBJECT, PLACE)
        shown = self.text if in_chain else f"{self.text} for {label.text}"
        return self._replace(text=shown, carries=label, line=self.place)

    def on_group(self, made_at: str) -> "Site":
        text = f"{self.text} on the group made at {made_at}"
        return self._replace(text=text, line=self.place) if made_at else self


_sites: dict[bytes, Site] = {}


def locate(depth: int) -> Site:
    """The site of the call that is `depth` frames above the caller."""
    key = native.stack_key(depth + 1, is_users, caller_of_backward)
    if not key:
        return Site("a backward pass or a callback", 0, False, True)
    site = _sites.get(key)
    if site is None:
        if len(_sites) >= _MOST_SITES:
            _sites.clear()
        own = _outwards(sys._getframe(1))[depth:]
        frames = [*own, *_outwards(caller_of_backward())]
        site = _sites[key] = _describe(frames[: len(key) // native.BYTES_PER_FRAME])
    return site


class _UsersFiles(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        if len(self) >= _MOST_SITES:
            self.clear()
        generated = "torchinductor_" in filename or filename.startswith("<eval_with_key>")
        torch = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep  # maybe a checkout
        users = stacks.is_users(filename) and not generated and not filename.startswith(torch)
        return self.setdefault(filename, users)


is_users = _UsersFiles()


def _outwards(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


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
    blocking = frames_of_blocking_message(codes)

    text = f"{os.path.basename(codes[own].co_filename)}:{frames[own].f_lineno}"
    if below and not (in_c10d[0] and len(names) == max(1, blocking)):
        names = ["backward"] if runs_backward(below[-1].f_code) else names
        chain = names[0] if len(names) == 1 else _chain([frame.f_code for frame in below])
        text += f" ({_package(below[0])}: {chain})"
    lines = [
        linecache.getline(f.f_code.co_filename, f.f_lineno or 0).strip() or str(f.f_lineno)
        for f in frames[own : own + 2]
    ]
    near, far = (zlib.crc32(ascii(facts).encode()) for facts in ([names, lines[0]], [names, lines]))
    from_autograd = runs_backward(codes[0])
    text = clip(text, _LONGEST_CHAIN + 80)
    return Site(text, near >> 2 << 32 | far, blocking > 0, from_autograd, pinned, in_c10d[0])


def _chain(codes: list[CodeType]) -> str:
    """The functions from a library's entry point down to the collective, in one line.

    All calls below a trainer's `fit` share their outer frames, so the inner ones are kept.
    """
    steps = [code for code in codes[1:-1] if not _FILLER.fullmatch(code.co_name)]

    def names(between: list[CodeType]) -> list[str]:
        each = (code.co_name for code in (codes[0], *between, codes[-1]))
        return [name for name, _ in itertools.groupby(each)]

    chain = names(steps)
    if len(" > ".join(chain)) > _LONGEST_CHAIN:
        # Of each file, the function that was asked for and the one that calls the next file.
        files = [list(run) for _, run in itertools.groupby(steps, lambda code: code.co_filename)]
        chain = names([code for run in files for code in (run[0], run[-1])])
    while len(" > ".join(chain)) > _LONGEST_CHAIN and len(chain) > 3:
        chain[1:3] = ["..."]
    return " > ".join(chain)


_BELOW = ("torch", "commcheck", "contextlib")


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]
