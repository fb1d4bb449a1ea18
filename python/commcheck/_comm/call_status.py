"""What this rank's watcher says of its checked calls, and of where the rank is."""

from collections.abc import Sequence

from commcheck._base import clock, stacks
from commcheck._comm.communicator import Communicator
from commcheck._protocol import Answer, Question
from commcheck._status import Certainty, Presence, Wait, first_rank

_CHECKED = "checked"


def describe(comms: Sequence[Communicator], question: Question) -> Answer:
    """A question may name the `group` of a call, and rounds of it that are `closed`."""
    if "show" in question:
        first_rank.show(*question["show"])
    group, closed = question.get("group"), question.get("closed")
    asked = next((comm for comm in comms if comm.key == group), None)
    if asked and closed:
        asked.rounds.interrupt(closed)

    last, thread = "", None
    done = [(comm, comm.finished) for comm in comms if comm.finished]
    if done:
        comm, (number, site, _, thread) = max(done, key=lambda d: (d[0] is asked, d[1][2]))
        where = "" if comm is asked or not group else " on another group"
        last = f"call {number}{where} at {site.decode()}"
    counts = {comm.key: finished[0] for comm, finished in done}

    wait, presence = None, None
    calls = {comm: call for comm in comms if (call := comm.active)}
    counts |= {comm.key: call.number for comm, call in calls.items() if call.waiting}
    busy = asked if asked in calls else next(iter(calls), None)
    if busy:
        thread = calls[busy].thread
    if busy and (call := calls[busy]).waiting:
        comm, line, waited = busy, call.site.decode(), clock.now() - call.started
        sequence = _CHECKED, comm.key, call.number
        wait = Wait(*sequence, comm.ranks, call.title, line, waited, Certainty.BLOCKED).pack()
        presence = Presence(line, call.waited, call.moving) if comm is asked else None
    return {
        "presence": presence,
        "wait": wait,
        "elsewhere": bool(wait and group and not presence),
        "counts": {_CHECKED: counts},
        "last": last,
        "stack": stacks.live_stack(thread),
    }
