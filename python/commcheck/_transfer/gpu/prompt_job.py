"""Jobs for a caller that does nothing but wait for them, and is in a hurry.

Waking a thread on an idle core takes as long as NCCL's launch, and a call would do it four times.
So both sides stay awake for a moment, and each lets go of the GIL before it tells the other.
"""

import os
from typing import Any, TypeVar

from commcheck._agreement import Job, Task
from commcheck._native.host import Relay

T = TypeVar("T")

_idle: "list[_Helper]" = []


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
    _task: Task[Any]

    def __init__(self) -> None:
        self._relay, self._turns = Relay(), 0
        Job(self._serve)  # never ends, but is looked after at exit like any job

    def assign(self, task: Task[Any]) -> tuple[Relay, int]:
        self._task = task
        self._turns += 1
        return self._relay, self._turns

    def _serve(self) -> None:
        finished = 0
        while True:
            self._relay.finish(finished)
            self._task.run()
            del self._task  # it may hold a payload
            finished += 1
            _idle.append(self)


os.register_at_fork(after_in_child=_idle.clear)
