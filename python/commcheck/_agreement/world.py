"""This process's sessions and watcher, which live as long as its default process group."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from commcheck import _hooks, _torch
from commcheck._agreement import inquiry, process, termination, whereabouts, workers
from commcheck._agreement.failover import Failover, Reservation, reserve_stores
from commcheck._agreement.handshake import Handshake
from commcheck._agreement.session import Session
from commcheck._agreement.store import Connection, Link
from commcheck._agreement.watcher import Watcher
from commcheck._errors import CommCheckError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from commcheck._agreement.call import Call

# How long the store's host stays for other ranks at the end of a healthy run.
_LINGER = 5.0
_SUBGROUP_LINGER = 0.3

sessions: dict[int, Session] = {}  # by the id of the group

_lock = threading.RLock()
_world: World | None = None
_last_closed = 0.0
_inherited: weakref.ref[ProcessGroup] | None = None  # the parent's default group, after a fork
_parents_state: list[object] = []


class World:
    def __init__(self, default: ProcessGroup) -> None:
        self.default_id = id(default)
        self._pid = os.getpid()
        self.watcher: Watcher | None = None
        self.expects_calls = False  # although it has made none
        self._reserved: dict[str, Reservation] = {}  # by the key of the group
        _torch.follow_groups()
        if default.size() > 1:
            link = Link(_torch.store_of(default), on_end=_fail_over)
            who = process.identify(_last_closed)
            self.watcher = Watcher(link, default.rank(), default.size(), who, self)
            self._termination = termination.Listener(self.watcher)
        _when_freed(default, self.close, "destroyed its process group")

    def open(self, group: ProcessGroup) -> Session:
        session = sessions[id(group)] = Session(group, self.watcher)
        if self.watcher is not None and 1 < session.size < self.watcher.world_size:
            session.failover = Failover(session, self._reserved)
        _when_freed(group, self._forget, id(group), weakref.ref(session))
        return session

    def close(self, verb: str) -> None:
        global _world, _last_closed
        with _lock:
            if _world is not self or os.getpid() != self._pid:
                return
            for hook in _hooks.before_close:
                hook()
            _world, _last_closed = None, process.uptime()
            farewell = process.name_departure(verb)
            healthy = farewell == verb and not any(s.broken for s in list(sessions.values()))
            for session in list(sessions.values()):
                session.close(farewell)
            if self.watcher is not None:
                self._termination.close()
                if verb != "exited":
                    self.watcher.let_host_go_first()
                linger = _LINGER if healthy else inquiry.REPORT_WAIT
                self.watcher.retire(farewell, linger, range(self.watcher.world_size))
            sessions.clear()
            self._reserved.clear()

    def whereabouts(self, question: dict[str, Any]) -> dict[str, Any]:
        destroyed = id(_torch.default_group()) != self.default_id
        return {**whereabouts.describe(list(sessions.values()), question), "destroyed": destroyed}

    def outlive_store(self, store: Connection, leaver: int, notice: str) -> None:
        if self.watcher is not None and (sessions or self.expects_calls):
            needless = {s.key for s in list(sessions.values()) if not s.meeting.uses_store}
            self._reserved |= reserve_stores(store, self.watcher, leaver, notice, needless)

    def needs_store(self, leaver: int, waited: float) -> bool:
        """Whether a call is using the store. One without `leaver` can soon do without."""
        return any(
            session.active
            and (session.meeting.uses_store or session.meeting.closed())
            and (leaver in session.places or waited < _SUBGROUP_LINGER)
            for session in list(sessions.values())
        )

    def keep_reports(self, store: Connection) -> None:
        for session in list(sessions.values()):
            session.meeting.keep_report(store)

    def _forget(self, group_id: int, reference: weakref.ref[Session]) -> None:
        session = reference()
        # The default group's session goes with the world, which still has to speak of it.
        if session and sessions.get(group_id) is session and group_id != self.default_id:
            del sessions[group_id]
            session.close(process.name_departure("destroyed the group"))


def session_of(group: Any) -> Session:
    if group is None:
        session = sessions.get(id(_torch.default_group()))
    else:
        session = sessions.get(id(group)) if _torch.is_registered(group) else None
    return session or _open(group)


def own_call() -> Call | None:
    """The checked call that this thread is in, if it has other ranks."""
    calls = (session.active for session in list(sessions.values()) if session.size > 1)
    return next((call for call in calls if call and call.thread == threading.get_ident()), None)


def current_world() -> World | None:
    """The world of the default group, if there is one. This starts the watcher."""
    global _world
    with _lock:
        default = _torch.default_group()
        if _world is not None and _world.default_id != id(default):
            _world.close("destroyed its process group")
        # shrink_group sets the default group before it registers it.
        if (
            _world is None
            and default
            and _torch.is_registered(default)
            and not _is_inherited(default)
        ):
            _world = World(default)
            _close_when_child_ends()
        return _world


def _open(group: Any) -> Session:
    default = _torch.default_group()
    if _torch.in_loader_worker() or _is_inherited(default):
        raise CommCheckError(
            "a checked call was made in a DataLoader worker or another forked child. Such a "
            "process is not a rank: make the call in the process that called init_process_group"
        )
    if _torch.is_non_member(group):
        raise ValueError(f"rank {default.rank() if default else 0} is not a member of this group")
    if group is not None and not _torch.is_registered(group):
        raise ValueError(
            f"group must be a live process group that this rank is a member of, not {group!r}"
        )
    with _lock:
        world = current_world()
        if world is not None:
            group = default if group is None else group
            return sessions.get(id(group)) or world.open(group)
    expected = os.environ.get("WORLD_SIZE", "").strip()
    if expected.isdecimal() and int(expected) > 1:
        raise CommCheckError(
            f"WORLD_SIZE is {expected}, but this process has no process group: make checked calls "
            "after init_process_group and before destroy_process_group"
        )
    return Session()


def _fail_over() -> None:
    for session in list(sessions.values()):
        if session.failover is not None:
            session.failover.start_early()


def _when_freed(group: ProcessGroup, action: Callable[..., None], *arguments: object) -> None:
    finalizer: Any = weakref.finalize(group, action, *arguments)
    finalizer.atexit = False  # exit has a farewell of its own


def _is_inherited(default: ProcessGroup | None) -> bool:
    return default is not None and _inherited is not None and _inherited() is default


@atexit.register
def _at_exit() -> None:
    with _lock:
        if (farewell := process.name_departure("exited")) != "exited":
            _announce_crash(farewell)
        if _world is not None:
            _world.close("exited")
    workers.settle_at_exit()


def _announce_crash(farewell: str) -> None:
    """Other ranks may be waiting in the default group's first call, which this one never made."""
    if _torch.default_group() is not None:
        # Refused in a forked child, and by Python 3.12, which starts no thread this late.
        with contextlib.suppress(RuntimeError):
            meeting = session_of(None).meeting
            if isinstance(meeting, Handshake) and not meeting.has_met():
                meeting.stay_away(farewell)


def _close_when_child_ends() -> None:
    """Forked children of multiprocessing skip atexit, and all of them hide their exception."""
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is not None and multiprocessing.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, _at_exit, exitpriority=-100)


def _after_fork() -> None:
    global _lock, _world, _inherited
    # Kept, not freed: their destructors would close what the parent still uses.
    _parents_state.append((_world, sessions.copy()))
    sessions.clear()
    _lock, _world = threading.RLock(), None
    default = _torch.default_group()
    _inherited = None if default is None else weakref.ref(default)


os.register_at_fork(after_in_child=_after_fork)
