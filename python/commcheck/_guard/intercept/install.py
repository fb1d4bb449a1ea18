"""Puts the guard between the program and torch, and keeps it in step with the default group."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from commcheck import _torch
from commcheck._base import hooks, log, timings
from commcheck._comm import current_registry
from commcheck._guard.adapters import ddp
from commcheck._guard.diagnose import start_up
from commcheck._guard.intercept import data_mode
from commcheck._guard.intercept.call_plan import plan
from commcheck._guard.intercept.labelling import label, label_creation
from commcheck._guard.intercept.messages import pass_message
from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.misuse import ForkedCalls, check_overlaps
from commcheck._guard.model.groups import SIMULATED_BACKENDS
from commcheck._guard.model.modes import modes
from commcheck._guard.model.sites import Site, is_users, locate
from commcheck._guard.replicas import follow_optimizers
from commcheck._torch.interception import (
    CallPlan,
    Dispatched,
    Launch,
    dispatch,
    forget_routes,
    kernels,
    plain_get_future,
    plain_is_completed,
    plain_wait,
)

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup, Work

T = TypeVar("T")

_guard: RankGuard | None = None
_retired: RankGuard | None = None  # still speaks for this rank in the watcher's last answer
_inherited: list[object] = []  # after a fork; freeing it would close what the parent uses
_forked: ForkedCalls | None = None  # in the child of a guarded rank
_all_threads = threading.enumerate
_epochs = itertools.count()
_lock = threading.RLock()
_started = False
_deferred = False  # whether the default group was not ready when it was set


def start() -> None:
    global _started
    with _lock:
        if not _started:
            _intercept()
            _started = True
        if modes.data:
            data_mode.start()
    forget_routes()  # the modes may have changed
    if _torch.default_group() is None:
        start_up.expect()
    else:
        _follow_default_group(late=True)


def _intercept() -> None:
    handlers = kernels.Handlers(_plan, _on_message, is_users)
    if unchecked := kernels.intercept_collectives(handlers):
        log.warn(
            f"commcheck guard: these operators of torch {torch.__version__} are unknown to it and "
            f"go unchecked: {', '.join(unchecked)}"
        )
    dispatch.intercept_work(_wait, _get_future, _is_completed)
    dispatch.intercept_waits_of_ddp(_waiting, _explain_wait)
    dispatch.intercept_backend_calls(_on_bypass)
    dispatch.intercept_new_groups(_on_new_group)
    dispatch.intercept_start_up(start_up.meeting, start_up.connecting)
    dispatch.follow_coalescing()
    ddp.ADAPTER.attempt(ddp.follow, _on_model)
    follow_optimizers(
        lambda: None if (guard := _guard) is None or guard.coverage.off else guard.replicas
    )
    _torch.after_default_group_changes(_follow_default_group)
    hooks.before_call.append(_on_checked_call)
    hooks.while_waiting.append(_interrupt_checked_call)
    hooks.on_question.append(_answer)
    hooks.before_close.append(_close)
    hooks.before_death.append(lambda: _guard is not None and _guard.monitor.before_death())
    hooks.waking_threads.append(_daemon_threads)
    _hide_own_threads()
    os.register_at_fork(after_in_child=_after_fork)


def _follow_default_group(late: bool = False) -> None:
    """It is `late` if the program may have used the group."""
    try:
        if (guard := _start_rank_guard(late)) and (default := _torch.default_group()):
            # Only Gloo's start-up waits for every rank.
            guard.meet_others("gloo" in _torch.backend_names(default).values())
    except Exception as error:
        if _guard is None:
            log.warn("commcheck guard: cannot start, and the job runs on without it", error)
        elif not _guard.coverage.contain(error):
            raise


def _start_rank_guard(late: bool) -> RankGuard | None:
    global _guard, _retired, _deferred
    if not _started:  # The hooks that were set before a failure let every call pass.
        return None
    default = _torch.default_group()
    _deferred = default is not None and not _torch.is_registered(default)  # as by shrink_group
    if default is not None and not _deferred:
        backends = _torch.backend_names(default).values()
        if SIMULATED_BACKENDS.intersection(backends) or _torch.in_loader_worker():
            return None
        dispatch.note_ranks(default)
    world = current_registry()  # closes the last one, and so its guard
    with _lock:
        _retired = None
        if _guard is not None or not (world and world.watcher):
            return None
        _guard = RankGuard(world.watcher, next(_epochs), late)
        # So that this rank can be named even if it is killed at once. No peer is involved.
        world.recorder.guarded = True
        if world.watcher.registered.wait(timings.store_request):
            world.recorder.ready.wait(timings.call_interval)
        return _guard


def _active() -> RankGuard | None:
    if _deferred:
        _follow_default_group()
    return None if (guard := _guard) is None or guard.coverage.off else guard


def _close() -> None:
    global _guard, _retired
    if (guard := _guard) is not None:
        _retired, _guard = guard, None
        forget_routes()
        data_mode.close()
        guard.close()


def _after_fork() -> None:
    global _guard, _retired, _lock, _forked
    if _forked := (_guard.forks if _guard else _forked):
        _forked.after_fork()
    _inherited.append((_guard, _retired))
    _guard, _retired, _lock = None, None, threading.RLock()
    forget_routes()


def _plan(call: Dispatched) -> CallPlan | None:
    if _forked:
        _forked.check(call, locate(2))
    if (guard := _active()) is None:
        return None
    try:
        site, labeller = label(guard, call, locate(2))
        if (planned := plan(guard, call, site)) is None:
            return None
        watch = _inspect(guard, call, site)
        return planned._replace(labeller=labeller, label=site.carries, watch=watch)
    except Exception as error:
        if not guard.coverage.contain(error):
            raise
        return None


def _inspect(
    guard: RankGuard, call: Dispatched, site: Site
) -> Callable[[Dispatched, Work], None] | None:
    """Looks at what concerns this rank alone. Returns what is to follow each launch."""
    check_overlaps(call, site, guard.rank)
    guard.replicas.note_call(call, site.carries)
    if not guard.unfinished.concerns(call, site):
        return None
    return guard.contained(guard.unfinished.add, site, call.reduction)


def _on_model(wrapper: Any, model: ddp.WrappedModel) -> None:
    if guard := _active():
        guard.replicas.add_model(wrapper, model)


def _on_message(call: Dispatched, launch: Launch) -> None:
    if _forked:
        _forked.check(call, locate(2))
    if (guard := _active()) is None:
        launch()
    else:
        site = locate(2)
        _contained(guard, launch, lambda once: _pass_message(guard, call, once, site))


def _pass_message(guard: RankGuard, call: Dispatched, launch: Launch, site: Site) -> None:
    site, works = label(guard, call, site)[0], []

    def launch_and_keep() -> Work | None:
        works.append(launch())
        return works[0]

    pass_message(guard, call, launch_and_keep, site)
    if (watch := _inspect(guard, call, site)) and works and works[0] is not None:
        watch(call, works[0])
    works.clear()


def _on_new_group(new: dispatch.NewGroup, create: Callable[[], Any]) -> Any:
    if (guard := _active()) is None:
        return create()
    site = locate(2)
    return _contained(
        guard, create, lambda once: guard.create_group(new, once, label_creation(site))
    )


def _contained(
    guard: RankGuard, plain: Callable[[], T], checked: Callable[[Callable[[], T]], object]
) -> T:
    """`checked` calls `plain`. If the guard fails, the outcome is that of `plain` alone."""
    results: list[T] = []
    errors: list[Exception] = []

    def once() -> T:
        try:
            results.append(plain())
        except Exception as error:
            errors.append(error)
            raise
        return results[0]

    try:
        checked(once)
    except Exception as error:
        if error in errors or not guard.coverage.contain(error):
            raise
        if errors:
            raise errors[0] from None
    finally:
        errors.clear()  # a cycle would pin the frames
    return results[0] if results else plain()


def _on_bypass(group: ProcessGroup, device: str) -> None:
    if guard := _active():
        guard.contained(guard.note_bypass)(group, device)


def _wait(work: Work, *limit: Any, **named: Any) -> bool:
    _before_wait(work)
    if id(work) in data_mode.unread.by_work:
        return data_mode.wait(work, lambda: _wait_for(work, limit, named))
    return _wait_for(work, limit, named)


def _wait_for(work: Work, limit: tuple[Any, ...], named: dict[str, Any]) -> bool:
    if (guard := _guard) and not (limit or named) and guard.works.finishes_at_once(work):
        return True
    followed = guard.works.followed.get(id(work)) if guard else None
    if guard and followed and not named.keys() - {"timeout"}:
        return guard.wait(followed, *limit, *named.values())
    try:
        with _waiting(work):
            return plain_wait(work, *limit, **named)
    except RuntimeError as error:
        if not (limit or named):  # The program expects a limit of its own to expire.
            _explain_wait(error)
        raise


def _waiting(work: Work | None = None) -> contextlib.AbstractContextManager[None]:
    return guard.timing.waiting(work) if (guard := _guard) else contextlib.nullcontext()


def _before_wait(work: Work | None) -> None:
    if (guard := _guard) and guard.unfinished.calls:
        guard.contained(guard.unfinished.before_wait)(work)


def _explain_wait(error: RuntimeError) -> None:
    if guard := _active():
        guard.contained(guard.explain_wait)(error)


def _is_completed(work: Work) -> bool:
    if plain_is_completed(work):
        _before_wait(work)
        return True
    if (guard := _guard) and (followed := guard.works.followed.get(id(work))):
        guard.works.waits.note_poll(followed.entry)
    return False


def _get_future(work: Work) -> Any:
    if (guard := _guard) is None:
        return plain_get_future(work)
    _before_wait(work)
    guard.works.waits.has_callbacks = True
    guard.contained(guard.timing.time_end_of_backward)()
    followed = guard.works.followed.get(id(work))
    return (
        followed.future if followed and followed.future is not None else data_mode.future_of(work)
    )


def _hide_own_threads() -> None:
    """Programs join every thread, or wait until one is left."""

    def of_program() -> list[threading.Thread]:
        return [each for each in _all_threads() if not each.name.startswith("commcheck")]

    threading.enumerate, threading.active_count = of_program, lambda: len(of_program())


def _daemon_threads() -> list[int]:
    """A plain wait would sleep through the exit, but a sliced one wakes."""
    return [each.native_id for each in _all_threads() if each.daemon and each.native_id]


def _on_checked_call(name: str, group: object) -> None:
    if guard := _active():
        _before_wait(None)
        guard.contained(guard.note_checked_call)(name, group, locate(1))


def _interrupt_checked_call() -> None:
    if (guard := _guard) is not None and (fault := guard.faults.undelivered):
        latest = guard.journal.latest(1)
        guard.faults.deliver(fault, latest[0] if latest else None)


def _answer(question: dict[str, Any], answer: dict[str, Any]) -> None:
    if (guard := _guard or _retired) is None:
        return
    if "leaving" in question:  # the store is about to go
        guard.exchange.close()
    guard.answer(question, answer)
