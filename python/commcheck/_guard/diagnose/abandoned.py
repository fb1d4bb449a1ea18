"""Keeps a faulty group while a work is stuck in it, since Gloo's destructor would wait for that."""

from __future__ import annotations

import ctypes
import dataclasses
import os
import threading
from typing import TYPE_CHECKING

from commcheck import _torch
from commcheck._base import clock, timings
from commcheck._torch.interception import break_connections, plain_is_completed

if TYPE_CHECKING:
    from torch.distributed import Work


@dataclasses.dataclass
class _Kept:
    group: object
    since: float
    works: list[Work]
    is_closed: bool = False


_kept: dict[int, _Kept]  # by the id of the group; it outlives the default group
_lock: threading.RLock


def keep(group: object, work: Work) -> None:
    if group is not None:
        with _lock:
            _kept.setdefault(id(group), _Kept(group, clock.now(), [])).works.append(work)


def release() -> None:
    """Frees the groups whose works have ended. In a destroyed group, it ends them."""
    for key, kept in _kept.copy().items():
        if not (kept.is_closed or _torch.is_registered(kept.group)):
            if clock.now() < kept.since + timings.wake_gloo_after:
                continue
            kept.is_closed = True
            break_connections(kept.group)
        with _lock:
            if not all(map(plain_is_completed, kept.works)):
                continue
            del _kept[key]
        kept.group = None  # first: a thread of Gloo's that frees a work needs the GIL


def _start_table() -> None:
    """Neither the interpreter's end nor a forked child may free it."""
    global _kept, _lock
    _kept, _lock = {}, threading.RLock()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


_start_table()
os.register_at_fork(after_in_child=_start_table)
