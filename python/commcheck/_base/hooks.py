"""Points where the guard, and the faults of `commcheck.testing`, take part. Otherwise empty."""

from collections.abc import Callable
from typing import Any

# Called at the start of each checked call with the operation's name and the process group or None.
before_call: list[Callable[[str, object], None]] = []

# Called while a checked call waits. An exception ends the call.
while_waiting: list[Callable[[], None]] = []

# Called with each `Question` that the watcher gets, and with an empty one when the rank exits. They
# add to the `Answer`, which is the second argument. Both are in _protocol/question.py.
on_question: list[Callable[[Any, Any], None]] = []

# Called when the default group is gone or the process ends, while the store is still in reach.
before_close: list[Callable[[], None]] = []

# Called when SIGTERM or an abort is about to end the process. They return whether they have logged
# a fault that explains it.
before_death: list[Callable[[], bool]] = []

# Return the native ids of threads that may want the GIL back while the interpreter shuts down.
waking_threads: list[Callable[[], list[int]]] = []

# Called last by a process that ends without the C library's exit handlers.
before_bare_exit: list[Callable[[], None]] = []
