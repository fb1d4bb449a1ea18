"""What this rank's measuring thread is doing, for the watchdog to publish."""

import itertools
import traceback
from pathlib import Path

from commcheck._base import stacks
from commcheck._cli.bench import heartbeat
from commcheck._cli.bench.findings import BenchFinding
from commcheck._cli.bench.heartbeat import DONE, IN_CALL, WAITING, WORKING, Heartbeat
from commcheck._cli.bench.measure import calls, coordinator
from commcheck._cli.host import host_name

_FRAMES_SHOWN = 3
_BENCH = Path(heartbeat.__file__).parent


class RankProgress:
    def __init__(self) -> None:
        self.step = 0
        self.activity = "start-up"
        self.trouble: BenchFinding | None = None
        self.done = False
        self.thread: int | None = None
        self._beats = itertools.count()
        self._last_step = -1

    def advance(self) -> None:
        self.step += 1

    def align(self, round_number: int) -> None:
        """Ranks make unequal numbers of calls in --pairs, so each round restarts the count."""
        self.step = round_number << 32

    def heartbeat(self) -> Heartbeat:
        step = self.step
        state, where = WORKING, ""
        if self.done:
            state = DONE
        elif step == self._last_step:
            state, where = locate(self.thread or 0)
        self._last_step = step
        beat = next(self._beats)
        return Heartbeat(beat, host_name(), step, self.activity, state, where, self.trouble)


def locate(thread: int) -> tuple[str, str]:
    """A thread's state and last frames. Read off its stack, so the timed loop records nothing."""
    if (top := stacks.frame_of(thread)) is None:
        return WORKING, "its end"
    frames = [(Path(f.f_code.co_filename), line, f.f_code) for f, line in traceback.walk_stack(top)]
    shown = reversed(frames[:_FRAMES_SHOWN])
    where = " > ".join(f"{path.name}:{line} {code.co_name}" for path, line, code in shown)
    if next((str(p) for p, _, _ in frames if _BENCH in p.parents), "") == coordinator.__file__:
        return WAITING, where
    path, _, code = frames[0]
    in_torch = path.parent.parts[-2:] in (("torch", "distributed"), ("torch", "cuda"))
    in_checked_call = str(path).startswith(stacks.PACKAGE) and _BENCH not in path.parents
    in_call = in_torch or in_checked_call or code is calls.wait_for.__code__
    return IN_CALL if in_call else WORKING, where
