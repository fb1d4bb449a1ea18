"""The guards of a job find each other by a checked call that no thread of the program waits for."""

from __future__ import annotations

import math
import threading
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from commcheck import _torch, _torch_dispatch
from commcheck._agreement import Call
from commcheck._agreement.session import Session

if TYPE_CHECKING:
    from commcheck._agreement.watcher import Watcher
    from commcheck._native.host import Rounds

# Raised whenever marks, letters or accounts change.
PROTOCOL = 3


class Acquaintance(NamedTuple):
    run: str  # new for each init_process_group, and the same on all ranks
    rounds: Rounds | None
    neighbours: dict[int, int]  # the place in `rounds` of each rank that shares memory


class Interrupted(Exception):
    pass


class _Greeting(Call):
    stop: threading.Event

    def wait(self, done: Callable[[float], bool]) -> bool:
        """Without deadline or warning: a rank that never comes has no guard, which is no fault."""
        while not done(0.02):
            if self.stop.is_set():
                raise Interrupted
            if self.session.meeting.closed():
                return False
        return True


def greet(watcher: Watcher, stop: threading.Event) -> Acquaintance:
    """Raises Interrupted once `stop` is set, and a CommCheckError if another rank has left."""
    session = _private_session(watcher, stop)
    call = _Greeting("the guard's greeting", None, math.inf, PROTOCOL, session)
    call.stop = stop
    with call:
        (run,) = call.agree(0, None, None, uuid.uuid4().hex.encode(), 0)
    session.release_keys()
    neighbours = {rank: member for member, rank in enumerate(session.local_ranks)}
    acquaintance = Acquaintance(run.decode(), session.meeting.host, neighbours)
    session.meeting.host = None  # the segment must not wait for the collector
    return acquaintance


def _private_session(watcher: Watcher, stop: threading.Event) -> Session:
    while (group := _torch.default_group()) is None or not _torch_dispatch.has_ranks(group):
        if stop.wait(0.001):
            raise Interrupted
    session = Session(group, watcher)
    session.key = f"guard/{session.key}"
    return session
