"""What this rank's watcher says of its checked calls, and of where the rank is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from commcheck import _clock
from commcheck._agreement import first_rank, process
from commcheck._agreement.absence_report import Presence
from commcheck._agreement.diagnosis import Certainty, Wait

if TYPE_CHECKING:
    from commcheck._agreement.session import Session

_CHECKED = "checked"


def describe(everywhere: Sequence[Session], question: dict[str, Any]) -> dict[str, Any]:
    """A question may name the `group` of a call, and rounds of it that are `closed`."""
    if "show" in question:
        first_rank.show(*question["show"])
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
    counts = {session.key: finished[0] for session, finished in done}

    wait, presence = None, None
    calls = [call for session in everywhere if (call := session.active)]
    counts |= {call.session.key: call.number for call in calls if call.waiting}
    if call := max(calls, key=lambda call: call.session is asked, default=None):
        thread = call.thread
    if call and call.waiting:
        session, line, waited = call.session, call.site.decode(), _clock.now() - call.started
        sequence = _CHECKED, session.key, call.number
        wait = Wait(*sequence, session.ranks, call.title, line, waited, Certainty.BLOCKED).pack()
        presence = Presence(line, waited, call.moving) if session is asked else None
    return {
        "presence": presence,
        "wait": wait,
        "elsewhere": bool(wait and group and not presence),
        "counts": {_CHECKED: counts},
        "last": last,
        "stack": process.live_stack(thread),
    }
