"""This process's communicators and watcher, which live as long as its default process group."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from commcheck import _torch
from commcheck._base import (
    CommCheckError,
    at_exit,
    cover_forked_exit,
    hooks,
    process,
    stacks,
    timings,
)
from commcheck._comm import call_status
from commcheck._comm.communicator import Communicator
from commcheck._protocol import Answer, Question
from commcheck._rounds import Bootstrap, Reservation, reserve_stores
from commcheck._status import RankRecorder, Watcher, termination
from commcheck._store import Connection, StoreClient

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


communicators: dict[int, Communicator] = {}  # by the id of the group

_lock = threading.RLock()
_registry: Registry | None = None
_last_closed = 0.0
_inherited: weakref.ref[ProcessGroup] | None = None  # the parent's default group, after a fork
_parents_state: list[object] = []


class Registry:
    def __init__(self, default: ProcessGroup) -> None:
        self.default_id = id(default)
        self._pid = os.getpid()
        self.watcher: Watcher | None = None
        self.expects_calls = False  # although it has made none
        self._reserved: dict[str, Reservation] = {}  # by the key of the group
        _torch.follow_groups()
        if default.size() > 1:
            client = StoreClient(_torch.store_of(default), on_end=_fail_over)
            who = process.identify(_last_closed)
            self.watcher = Watcher(client, default.rank(), default.size(), who, self)
            self.recorder = RankRecorder(self.watcher)
            self._sigterm = termination.SigtermListener(self.watcher, self.recorder)
        _when_freed(default, self.close, "destroyed its process group")

    def open(self, group: ProcessGroup) -> Communicator:
        comm = communicators[id(group)] = Communicator(group, self.watcher, self._reserved)
        _when_freed(group, self._forget, id(group), weakref.ref(comm))
        return comm

    def close(self, verb: str) -> None:
        global _registry, _last_closed
        with _lock:
            if _registry is not self or os.getpid() != self._pid:
                return
            for hook in hooks.before_close:
                hook()
            _registry, _last_closed = None, process.uptime()
            exit_reason = stacks.name_departure(verb)
            comms = list(communicators.values())
            healthy = exit_reason == verb and not any(comm.broken for comm in comms)
            for comm in comms:
                comm.close(exit_reason)
            if self.watcher is not None:
                self._sigterm.close()
                self.recorder.end(exit_reason, timings.save_at_exit)
                self.recorder.close()
                if verb != "exited":
                    self.watcher.let_host_go_first()
                linger = timings.store_host_linger if healthy else timings.report
                self.watcher.stop(exit_reason, linger, range(self.watcher.world_size))
            communicators.clear()
            self._reserved.clear()

    def describe(self, question: Question) -> Answer:
        answer = call_status.describe(list(communicators.values()), question)
        answer["destroyed"] = id(_torch.default_group()) != self.default_id
        return answer

    def prepare_failover(self, store: Connection, leaver: int, notice: str) -> None:
        if self.watcher is not None and (communicators or self.expects_calls):
            needless = {c.key for c in list(communicators.values()) if not c.rounds.uses_store}
            self._reserved |= reserve_stores(store, self.watcher, leaver, notice, needless)

    def needs_store(self, leaver: int, waited: float) -> bool:
        """Whether a call is using the store. One without `leaver` can soon do without."""
        return any(
            comm.active
            and (comm.rounds.uses_store or comm.rounds.closed())
            and (leaver in comm.group_ranks or waited < timings.store_host_linger_for_others)
            for comm in list(communicators.values())
        )

    def keep_reports(self, store: Connection) -> None:
        for comm in list(communicators.values()):
            comm.rounds.keep_report(store)

    def _forget(self, group_id: int, reference: weakref.ref[Communicator]) -> None:
        comm = reference()
        # The default group's goes with the registry, which still has to speak of it.
        if comm and communicators.get(group_id) is comm and group_id != self.default_id:
            del communicators[group_id]
            comm.close(stacks.name_departure("destroyed the group"))


def communicator_of(group: Any) -> Communicator:
    if group is None:
        comm = communicators.get(id(_torch.default_group()))
    else:
        comm = communicators.get(id(group)) if _torch.is_registered(group) else None
    return comm or _open(group)


def current_registry() -> Registry | None:
    """The registry of the default group, if there is one. This starts the watcher."""
    global _registry
    with _lock:
        default = _torch.default_group()
        if _registry is not None and _registry.default_id != id(default):
            _registry.close("destroyed its process group")
        # shrink_group sets the default group before it registers it.
        if (
            _registry is None
            and default
            and _torch.is_registered(default)
            and not _is_inherited(default)
        ):
            _registry = Registry(default)
            cover_forked_exit()
        return _registry


def _open(group: Any) -> Communicator:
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
        registry = current_registry()
        if registry is not None:
            group = default if group is None else group
            return communicators.get(id(group)) or registry.open(group)
    expected = os.environ.get("WORLD_SIZE", "").strip()
    if expected.isdecimal() and int(expected) > 1:
        raise CommCheckError(
            f"WORLD_SIZE is {expected}, but this process has no process group: make checked calls "
            "after init_process_group and before destroy_process_group"
        )
    return Communicator()


def _fail_over() -> None:
    for comm in list(communicators.values()):
        if comm.size > 1:
            comm.store.move_early(comm.rounds.uses_store)


def _when_freed(group: ProcessGroup, action: Callable[..., None], *arguments: object) -> None:
    finalizer: Any = weakref.finalize(group, action, *arguments)
    finalizer.atexit = False  # _at_exit gives another exit reason


def _is_inherited(default: ProcessGroup | None) -> bool:
    return default is not None and _inherited is not None and _inherited() is default


def _at_exit() -> None:
    with _lock:
        if (exit_reason := stacks.name_departure("exited")) != "exited":
            _announce_crash(exit_reason)
        if _registry is not None:
            _registry.close("exited")


def _announce_crash(exit_reason: str) -> None:
    """Other ranks may be waiting in the default group's first call, which this one never made."""
    if _torch.default_group() is not None:
        # Refused in a forked child, and by Python 3.12, which starts no thread this late.
        with contextlib.suppress(RuntimeError):
            if isinstance(rounds := communicator_of(None).rounds, Bootstrap):
                rounds.announce_crash(exit_reason)


def _after_fork() -> None:
    global _lock, _registry, _inherited
    # Kept, not freed: their destructors would close what the parent still uses.
    _parents_state.append((_registry, communicators.copy()))
    communicators.clear()
    _lock, _registry = threading.RLock(), None
    default = _torch.default_group()
    _inherited = None if default is None else weakref.ref(default)


at_exit(_at_exit)
os.register_at_fork(after_in_child=_after_fork)
