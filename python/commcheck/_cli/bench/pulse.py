"""What this rank's measuring thread is doing, for the watchdog to publish."""

import itertools
import threading
import traceback
from pathlib import Path

from commcheck._base import stacks
from commcheck._cli.bench import diagnosis
from commcheck._cli.bench.diagnosis import Heartbeat
from commcheck._cli.bench.findings import Finding
from commcheck._cli.host import host_name

_FRAMES_SHOWN = 3
_BENCH = Path(__file__).parent


class Pulse:
    def __init__(self) -> None:
        self.step = 0
        self.activity = "start-up"
        self.trouble: Finding | None = None
        self.done = False
        self.worker: threading.Thread | None = None
        self._beats = itertools.count()
        self._last_step = -1

    def advance(self) -> None:
        self.step += 1

    def align(self, meeting: int) -> None:
        """Ranks make unequal numbers of calls in --pairs, so each meeting restarts the count."""
        self.step = meeting << 32

    def heartbeat(self) -> Heartbeat:
        step = self.step
        state, where = diagnosis.WORKING, ""
        if self.done:
            state = diagnosis.DONE
        elif step == self._last_step:
            state, where = self._locate()
        self._last_step = step
        beat = next(self._beats)
        return Heartbeat(beat, host_name(), step, self.activity, state, where, self.trouble)

    def _locate(self) -> tuple[str, str]:
        """Reads the state off the stack, so that the timed loop need not record it."""
        top = stacks.frame_of((self.worker and self.worker.ident) or 0)
        if top is None:
            return diagnosis.WORKING, "its end"
        frames = [
            (Path(frame.f_code.co_filename), line, frame.f_code.co_name)
            for frame, line in itertools.islice(traceback.walk_stack(top), _FRAMES_SHOWN)
        ]
        where = " > ".join(f"{path.name}:{line} {name}" for path, line, name in reversed(frames))
        path, _, function = frames[0]
        if path == _BENCH / "channel.py":
            return diagnosis.WAITING, where
        in_torch = path.parent.parts[-2:] in (("torch", "distributed"), ("torch", "cuda"))
        in_checked_call = str(path).startswith(stacks.PACKAGE) and _BENCH not in path.parents
        if in_torch or in_checked_call or function == "wait_for":
            return diagnosis.IN_CALL, where
        return diagnosis.WORKING, where
