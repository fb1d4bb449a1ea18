"""A one-round broadcast on one host without a `Call`, which costs five times the round itself.

It can only succeed. Anything else, a wait of over 2 ms included, is left to an ordinary call with
the same arguments, which takes over the record if it was posted here.
"""

from threading import get_ident
from typing import Any

from commcheck._agreement.one_host import OneHost
from commcheck._agreement.process import public_call_site
from commcheck._agreement.record import ENCLOSED, MAX_TAG, sign_call
from commcheck._agreement.world import session_of
from commcheck._clock import now
from commcheck._hooks import before_call
from commcheck._wording import name_exception


def express_broadcast(
    name: str, payload: bytes, src: Any, group: Any, timeout: Any, tag: Any
) -> bytes | None:
    """What `src` encloses, or None. `payload` is empty where there is nothing short to send."""
    if before_call:
        return None
    session = session_of(group)
    meeting = session.meeting
    root = 0 if src is None else session.places.get(src) if type(src) is int else None
    if root != session.place:
        payload = b""
    elif not payload:
        return None
    if (
        root is None
        or type(meeting) is not OneHost
        or not (timeout is None or (type(timeout) in (int, float) and timeout > 0))
        or not (tag is None or (type(tag) is str and len(tag) <= MAX_TAG))
        or meeting.posted
        or session.broken
        or session.lost_verdict
        or session.settings is None
        or not session.turn.acquire(False)
    ):
        return None
    try:
        signature = sign_call(name, session.ranks[root], tag, None, None, False, None)
        site = public_call_site()
        meeting.posted = signature, payload
        payloads = meeting.host.meet(signature, payload, site, root)
        if payloads is None or payloads[0][:1] != ENCLOSED:
            return None
        meeting.posted = None
        session.calls += 1
        session.corruptions = 0
        session.finished = session.calls, site, now(), get_ident()
        return payloads[0][1:]
    except BaseException as error:  # Ctrl-C: the record may be posted, or not
        session.leave(f"left {name} with {name_exception(error)}")
        raise
    finally:
        session.turn.release()
