"""Puts the guard between the program and torch, and keeps it in step with the default group."""

from __future__ import annotations

import itertools
import logging
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from commcheck import _hooks, _torch, _torch_dispatch, _torch_kernels
from commcheck._agreement.store import GRACE
from commcheck._agreement.world import current_world
from commcheck._guard.groups import SIMULATED_BACKENDS
from commcheck._guard.messages import pass_message
from commcheck._guard.passage import nan_finder, plan
from commcheck._guard.rank_guard import RankGuard
from commcheck._guard.sites import is_users, locate
from commcheck._torch_dispatch import plain_get_future, plain_wait
from commcheck._torch_kernels import Launch, Plan, forget_routes
from commcheck._torch_operators import Dispatched

if TYPE_CHECKING:
    from torch.distributed import Work

_guard: RankGuard | None = None
_retired: RankGuard | None = None  # still speaks for this rank in the watcher's farewell
_inherited: list[object] = []  # after a fork; freeing it would close what the parent uses
_epochs = itertools.count()
_lock = threading.RLock()
_started = False

_log = logging.getLogger("commcheck")


def start() -> None:
    global _started
    with _lock:
        if not _started:
            _started = True
            _intercept()
    forget_routes()  # the modes may have changed
    _follow_default_group()


def _intercept() -> None:
    handlers = _torch_kernels.Handlers(_plan, _on_message, is_users)
    if unchecked := _torch_kernels.intercept_collectives(handlers):
        _log.warning(
            "commcheck guard: these operators of torch %s are unknown to it and go unchecked: %s",
            *(torch.__version__, ", ".join(unchecked)),
        )
    _torch_dispatch.intercept_work(_wait, _get_future)
    _torch_dispatch.intercept_new_groups(_on_new_group)
    _torch_dispatch.after_default_group_changes(_follow_default_group)
    _torch_dispatch.when_loss_is_scaled(lambda: setattr(nan_finder, "loss_is_scaled", True))
    _hooks.before_call.append(_on_checked_call)
    _hooks.while_waiting.append(_interrupt_checked_call)
    _hooks.on_question.append(_answer)
    _hooks.before_close.append(_close)
    _hooks.waking_threads.append(_daemon_threads)
    os.register_at_fork(after_in_child=_after_fork)


def _follow_default_group() -> None:
    global _guard, _retired
    default = _torch.default_group()
    simulated = (
        default is not None
        and _torch.is_registered(default)
        and (SIMULATED_BACKENDS.intersection(_torch.backend_names(default).values()))
    )
    if simulated or _torch.in_loader_worker():
        return
    world = current_world()  # closes the last one, and so its guard
    with _lock:
        _retired = None
        if _guard is None and default is not None and world and world.watcher:
            _guard = RankGuard(world.watcher, default.size(), next(_epochs))
            # So that this rank can be named even if it is killed at once. No peer is involved.
            world.watcher.registered.wait(GRACE)


def _close() -> None:
    global _guard, _retired
    if (guard := _guard) is not None:
        _retired, _guard = guard, None
        forget_routes()
        guard.close()


def _after_fork() -> None:
    global _guard, _retired, _lock
    _inherited.append((_guard, _retired))
    _guard, _retired, _lock = None, None, threading.RLock()
    forget_routes()


def _plan(call: Dispatched) -> Plan | None:
    return None if (guard := _guard) is None else plan(guard, call, locate(2))


def _on_message(call: Dispatched, launch: Launch) -> None:
    if (guard := _guard) is None:
        launch()
    else:
        pass_message(guard, call, launch, locate(2))


def _on_new_group(new: _torch_dispatch.NewGroup, create: Callable[[], Any]) -> Any:
    return create() if (guard := _guard) is None else guard.create_group(new, create, locate(2))


def _wait(work: Work, *limit: Any, **named: Any) -> bool:
    if (guard := _guard) and not (limit or named) and guard.works.finishes_at_once(work):
        return True
    followed = guard.works.followed.get(id(work)) if guard else None
    if guard is None or followed is None or named.keys() - {"timeout"}:
        return plain_wait(work, *limit, **named)
    return guard.wait(followed, *limit, *named.values())


def _get_future(work: Work) -> Any:
    if (guard := _guard) is None:
        return plain_get_future(work)
    guard.works.waits.has_callbacks = True
    followed = guard.works.followed.get(id(work))
    return followed.future if followed and followed.future is not None else plain_get_future(work)


def _daemon_threads() -> list[int]:
    """A plain wait would sleep through the exit, but a sliced one wakes."""
    return [each.native_id for each in threading.enumerate() if each.daemon and each.native_id]


def _on_checked_call(name: str, group: object) -> None:
    if (guard := _guard) is not None:
        guard.note_checked_call(name, group, locate(1))


def _interrupt_checked_call() -> None:
    if (guard := _guard) is not None and (fault := guard.faults.undelivered):
        guard.faults.deliver(fault)


def _answer(question: dict[str, Any], answer: dict[str, Any]) -> None:
    if (guard := _guard or _retired) is None:
        return
    if "leaving" in question:  # the store is about to go
        guard.exchange.close()
    answer |= guard.inquest.answer(question)
