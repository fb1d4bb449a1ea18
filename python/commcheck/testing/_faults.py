"""Faults that strike one rank at one checked call."""

import math
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import KW_ONLY, dataclass

from commcheck._base import hooks


def require_int(name: str, value: object, lowest: int, highest: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if not lowest <= value <= highest:
        bounds = f"at least {lowest}" if highest == math.inf else f"from {lowest} to {highest}"
        raise ValueError(f"{name} must be {bounds}, not {value}")


@dataclass(frozen=True)
class Fault:
    """Strikes `rank` at its `call`-th checked call, counting from 1.

    With `operation`, such as "safe_broadcast", only calls of that name count.
    """

    rank: int
    _: KW_ONLY
    call: int = 1
    operation: str | None = None

    def __post_init__(self) -> None:
        require_int("rank", self.rank, 0)
        require_int("call", self.call, 1)

    def _strike_at_start(self) -> bool:
        return False

    def _strike_received(self, sender: int, data: memoryview, earlier: Counter[int]) -> bool:
        return False


@dataclass(frozen=True)
class LateRank(Fault):
    """The rank sleeps for `seconds` before it joins the call."""

    seconds: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, not {self.seconds}")

    def _strike_at_start(self) -> bool:
        time.sleep(self.seconds)
        return True


@dataclass(frozen=True)
class DeadRank(Fault):
    """The rank is killed with SIGKILL before it joins the call. Its result is a `Lost`."""

    def _strike_at_start(self) -> bool:
        os.kill(os.getpid(), signal.SIGKILL)
        return True


@dataclass(frozen=True, kw_only=True)
class FlippedBit(Fault):
    """Flips a bit of the first bytes that the rank receives in the call, from `sender` if set.

    With `after`, that many bytes arrive intact first, so that a later step of the call is struck.
    """

    sender: int | None = None
    after: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_int("after", self.after, 0)
        if self.sender is not None:
            require_int("sender", self.sender, 0)

    def _strike_received(self, sender: int, data: memoryview, earlier: Counter[int]) -> bool:
        first = self.after - (earlier.total() if self.sender is None else earlier[sender])
        if self.sender not in (None, sender) or data.nbytes <= first:
            return False
        data.cast("B")[(first + data.nbytes) // 2] ^= 1
        return True


class ArmedFault:
    """A fault that is hooked into this process's checked calls. It strikes at most once."""

    def __init__(self, fault: Fault) -> None:
        self._fault = fault
        self._calls = 0
        self._due = False
        self._struck = False
        self._received = Counter[int]()  # bytes in the call, by sender
        hooks.before_call.append(self._before_call)

    def _before_call(self, operation: str, group: object) -> None:
        counts = self._fault.operation in (None, operation)
        self._calls += counts
        self._due = counts and self._calls == self._fault.call
        if self._due:
            self._struck = self._fault._strike_at_start()

    def damage(self, sender: int, data: memoryview) -> None:
        if self._due and not self._struck:
            self._struck = self._fault._strike_received(sender, data, self._received)
            self._received[sender] += data.nbytes

    def require_struck(self) -> None:
        """A test whose fault never struck has tested no recovery, so it must not pass."""
        if self._struck:
            return
        if self._calls < self._fault.call:
            why = f"the rank made {self._calls} such checked call(s)"
        else:
            why = "the rank received no such bytes in that call"
        raise AssertionError(f"{self._fault} never struck: {why}")


@contextmanager
def armed(faults: Sequence[Fault], rank: int) -> Iterator[None]:
    """Lets those of a run's faults strike that are meant for this rank."""
    own = [ArmedFault(fault) for fault in faults if fault.rank == rank]

    def damage(sender: int, data: memoryview) -> None:
        for fault in own:
            fault.damage(sender, data)

    with ExitStack() as stack:
        if receivers := {fault.rank for fault in faults if isinstance(fault, FlippedBit)}:
            from commcheck.testing._transports import damaged_transports  # imports torch

            stack.enter_context(damaged_transports(damage if rank in receivers else None))
        yield
    for fault in own:
        fault.require_struck()
