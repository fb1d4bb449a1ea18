"""What this rank's watcher says of its checked calls, and of where the rank is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from commcheck import _clock
from commcheck._agreement import process
from commcheck._wording import name_ranks

if TYPE_CHECKING:
    from commcheck._agreement.session import Session


def describe(everywhere: Sequence[Session], question: dict[str, Any]) -> dict[str, Any]:
    group, closed = question.get("group"), question.get("closed")
    asked = next((session for session in everywhere if session.key == group), None)
    if asked and closed:
        asked.meeting.interrupt(closed)

    last, thread = "", None
    done = [(session, session.finished) for session in everywhere if session.finished]
    if done:
        session, (number, site, _, thread) = max(done, key=lambda d: (d[0] is asked, d[1][2]))
        where = "" if session is asked or not group else " on another group"
        last = f"call {number}{where} at {site.decode()}"

    current = None
    calls = [call for session in everywhere if (call := session.active)]
    if call := max(calls, key=lambda call: call.session is asked, default=None):
        thread = call.thread
    if call and call.waiting:
        current = {
            "here": call.session is asked,
            "title": call.title,
            "ranks": name_ranks(call.session.ranks),
            "site": call.site.decode(),
            "waited": _clock.now() - call.started,
            "moving": call.moving,
        }
    stack = process.live_stack(thread)
    return {"call": current, "last": last, "stack": stack}
