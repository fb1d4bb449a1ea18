"""A one-round broadcast on one host without a `Call`, which costs five times the round itself.

It can only succeed. Anything else, a wait of over 2 ms included, is left to an ordinary call with
the same arguments, which takes over the record if it was posted here.
"""

from threading import get_ident
from typing import Any

from commcheck._base import before_call, name_exception, now, public_call_site
from commcheck._comm.registry import communicator_of
from commcheck._protocol import ENCLOSED, MAX_TAG, sign_call
from commcheck._rounds import SharedMemoryRounds


def small_broadcast(
    name: str, payload: bytes, src: Any, group: Any, timeout: Any, tag: Any
) -> bytes | None:
    """What `src` encloses, or None. `payload` is empty where there is nothing short to send."""
    if before_call:
        return None
    comm = communicator_of(group)
    rounds = comm.rounds
    root = 0 if src is None else comm.group_ranks.get(src) if type(src) is int else None
    if root != comm.group_rank:
        payload = b""
    elif not payload:
        return None
    if (
        root is None
        or type(rounds) is not SharedMemoryRounds
        or not (timeout is None or (type(timeout) in (int, float) and timeout > 0))
        or not (tag is None or (type(tag) is str and len(tag) <= MAX_TAG))
        or rounds.posted
        or comm.broken
        or comm.lost_verdict
        or comm.settings is None
        or not comm.turn.acquire(False)
    ):
        return None
    try:
        signature = sign_call(name, comm.ranks[root], tag, None, None, False, None)
        site = public_call_site()
        rounds.posted = signature, payload
        payloads = rounds.host.meet(signature, payload, site, root)
        if payloads is None or payloads[0][:1] != ENCLOSED:
            return None
        rounds.posted = None
        comm.calls += 1
        comm.corruptions = 0
        comm.finished = comm.calls, site, now(), get_ident()
        return payloads[0][1:]
    except BaseException as error:  # Ctrl-C: the record may be posted, or not
        comm.leave(f"left {name} with {name_exception(error)}")
        raise
    finally:
        comm.turn.release()
