"""What can be seen of plain collectives and of DataLoaders without the guard."""

import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from commcheck._torch import distributed

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_AUTOGRAD = os.path.join("torch", "autograd", "__init__.py")
_LOADER = os.path.join("torch", "utils", "data", "dataloader.py")
_FETCHER = os.path.join("torch", "utils", "data", "_utils", "fetch.py")
_WORKER = "torch.utils.data._utils.worker"
_CALLS = re.compile(r"(all_|barrier|broadcast|gather|monitored|recv|reduce|scatter|send).*")
_INDIRECT = re.compile(r"_distributed_broadcast_coalesced|_pre_forward")


class PlainCall(NamedTuple):
    name: str
    sequence: str
    ranks: list[int]  # that must make it
    certain: bool  # else the frame may or may not be waiting for a collective


def plain_call_in(innermost: FrameType) -> PlainCall | None:
    """The call of torch.distributed that a thread is in."""
    if (default := distributed.default_group()) is None:
        return None
    frames = [f for f, _ in traceback.walk_stack(innermost) if f.f_code.co_filename.endswith(_C10D)]
    if not (calls := [frame for frame in frames if _CALLS.fullmatch(frame.f_code.co_name)]):
        code = innermost.f_code
        line = linecache.getline(code.co_filename, innermost.f_lineno or 0)
        if not (runs_backward(code) or _INDIRECT.fullmatch(code.co_name) or ".wait()" in line):
            return None
        everybody = distributed.global_ranks(default)
        return PlainCall("a plain collective", distributed.group_key(default), everybody, False)
    name, arguments = calls[-1].f_code.co_name, calls[-1].f_locals
    group = arguments.get("group") or default
    if not distributed.is_registered(group):
        return None
    key, ranks = distributed.group_key(group), distributed.global_ranks(group)
    if name.startswith(("send", "recv")):
        sends = name.startswith("send")
        if type(peer := arguments.get("dst" if sends else "src")) is not int:
            return None
        ranks = [default.rank(), peer] if sends else [peer, default.rank()]
        key += "/{}>{}".format(*ranks)
    return PlainCall(name, key, ranks, True)


def runs_backward(code: CodeType) -> bool:
    """Whether this innermost function calls autograd's engine. Before torch 2.3, several do."""
    name = code.co_name
    return name == "_engine_run_backward" or (
        name in ("backward", "grad") and code.co_filename.endswith(_AUTOGRAD)
    )


def frames_of_blocking_message(codes: Sequence[CodeType]) -> int:
    """How many of these, from the innermost, are `send` or `recv`. Newer ones call `isend`."""
    for count, code in enumerate(codes[:2], 1):
        if not code.co_filename.endswith(_C10D):
            break
        if code.co_name in ("send", "recv"):
            return count
    return 0


def plain_launches() -> int:
    """Rises with each plain call, on backends that count them."""
    return sum(map(distributed.launches_on, distributed.live_groups()))


def waits_for_loader(innermost: FrameType | None) -> bool:
    return _is_in(innermost, _LOADER, "_next_data")


def fetches_batch(innermost: FrameType | None) -> bool:
    return _is_in(innermost, _FETCHER, "fetch")


def before_loader_workers(start: Callable[[], None] | None) -> None:
    """`start` runs first in each DataLoader worker from now on. It must bear being pickled."""
    if (module := sys.modules.get(_WORKER)) is not None:
        loop = _unwrapped(module._worker_loop)
        if start and getattr(loop, "__module__", "") == _WORKER:  # else a library has replaced it
            loop = _WorkerLoop(loop, start)
        vars(module)["_worker_loop"] = loop


class _WorkerLoop:
    def __init__(self, loop: Callable[..., None] | None, start: Callable[[], None]) -> None:
        functools.update_wrapper(self, loop or _unwrapped(_worker_module()._worker_loop))
        self._start = start

    def __call__(self, *arguments: Any, **named: Any) -> None:
        self._start()
        vars(self)["__wrapped__"](*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return _WorkerLoop, (None, self._start)  # torch's own is no longer found under its name


def _worker_module() -> Any:
    return __import__(_WORKER, fromlist=["_worker_loop"])


def _unwrapped(loop: Any) -> Any:
    return vars(loop)["__wrapped__"] if isinstance(loop, _WorkerLoop) else loop


def _is_in(innermost: FrameType | None, file: str, function: str) -> bool:
    codes = (frame.f_code for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return any(code.co_name == function and code.co_filename.endswith(file) for code in codes)
