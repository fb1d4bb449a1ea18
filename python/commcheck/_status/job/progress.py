"""How long this rank has stood still, and the plain call that it waits in if it has no guard."""

from commcheck import _torch
from commcheck._base import clock, main_frame, stacks
from commcheck._native import host
from commcheck._status.diagnosis import Certainty, Wait

PLAIN = "plain"  # such calls are not counted: a rank has made one only while it is in it


class Standstill:
    def __init__(self) -> None:
        self._calls: object = None
        self._stack = ""
        self._last_move = clock.now()

    def look(self, guarded: bool) -> float:
        """The seconds for which the rank has made no call and stayed on the same lines."""
        now, stack = clock.now(), stacks.live_stack()
        calls = host.logged_calls(), 0 if guarded else _torch.plain_launches()
        if calls != self._calls or stack != self._stack:
            self._last_move = now
        self._calls, self._stack = calls, stack
        return now - self._last_move

    def plain_wait(self, still: float) -> Wait | None:
        if (frame := main_frame()) is None or (call := _torch.plain_call_in(frame)) is None:
            return None
        certainty = Certainty.BLOCKED if call.certain else Certainty.POSSIBLE
        site = stacks.users_site(frame)
        return Wait(PLAIN, call.sequence, 1, call.ranks, call.name, site, still, certainty)
