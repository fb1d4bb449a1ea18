"""Jobs for a caller that does nothing but wait for them, and is in a hurry.

Waking a thread on an idle core takes as long as NCCL's launch, and a call would do it four times.
So both sides stay awake for a moment, and each lets go of the GIL before it tells the other.
"""

import os
import threading
import weakref
from typing import Any, TypeVar

from commcheck._base import hooks
from commcheck._comm import Future, Task
from commcheck._native.host import Relay

T = TypeVar("T")

_idle: "list[_Helper]" = []
_threads: list[int] = []  # native ids


class PromptJob(Task[T]):
    """Runs `work` on another thread, from the first `wait` on."""

    _turn: tuple[Relay, int] | None = None

    def wait(self, seconds: float) -> bool:
        if self._turn is None:
            try:
                helper = _idle.pop()
            except IndexError:
                helper = _Helper()
            self._turn = helper.assign(self)
        relay, number = self._turn
        return relay.run(number, max(seconds, 0))


class _Helper:
    # Weak, since Ctrl-C may keep its turn from starting, and it may hold a payload.
    _task: weakref.ref[Task[Any]]

    def __init__(self) -> None:
        self._relay, self._turns = Relay(), 0
        Future(self._serve)  # never ends; the end of each task marks its thread as idle

    def assign(self, task: Task[Any]) -> tuple[Relay, int]:
        self._task = weakref.ref(task)
        self._turns += 1
        return self._relay, self._turns

    def _serve(self) -> None:
        _threads.append(threading.get_native_id())
        finished = 0
        while True:
            self._relay.finish(finished)
            if task := self._task():
                task.run()
            del task
            finished += 1
            _idle.append(self)


hooks.waking_threads.append(_threads.copy)
os.register_at_fork(after_in_child=_idle.clear)
os.register_at_fork(after_in_child=_threads.clear)
