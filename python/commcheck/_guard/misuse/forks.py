"""Calls that a forked process makes on its parent's group."""

from __future__ import annotations

import mmap
import os
import weakref
from typing import Any

from commcheck import _torch
from commcheck._base import CommCheckError, log
from commcheck._guard.model.sites import Site
from commcheck._status import findings
from commcheck._torch.interception import Dispatched

_ROOM = 2048


class ForkedCalls:
    """Made in the parent. A child cannot use the store, so it reports through shared memory."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._report = mmap.mmap(-1, _ROOM)
        self._inherited: weakref.WeakSet[Any] = weakref.WeakSet()
        self._places: set[str] = set()

    def after_fork(self) -> None:
        self._inherited.update(_torch.live_groups())

    def check(self, call: Dispatched, site: Site) -> None:
        """In the child. Raises if the call would wait for ever."""
        if call.group not in self._inherited:
            return
        text = (
            f"{call.call} at {site.text} is made by process {os.getpid()}, a fork of rank "
            f"{self._rank}, on its parent's process group\n"
            "  A group's threads and connections do not survive a fork. Make the call in the "
            "rank's own process,\n  not in a DataLoader's worker."
        )
        if site.place not in self._places and not self._report[0]:
            self._report[:] = text.encode(errors="replace")[:_ROOM].ljust(_ROOM, b"\0")
            log.warn(f"commcheck guard: warning: {text}")
        self._places.add(site.place)
        if call.synchronous and set(_torch.backend_names(call.group).values()) == {"gloo"}:
            raise CommCheckError(text)

    def collect(self) -> None:
        """In the parent."""
        if self._report[0]:
            text = self._report[:].rstrip(b"\0").decode(errors="replace")
            findings.warn("forked_call", text, [self._rank], topic="", logged=True)
