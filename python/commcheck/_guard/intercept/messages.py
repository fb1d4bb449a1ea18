"""Takes a send or a receive through the guard."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from commcheck._guard.compare.payloads import Digests
from commcheck._guard.intercept.call_plan import examine
from commcheck._guard.intercept.data_mode import verify
from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.model.descriptions import Description
from commcheck._guard.model.groups import Group
from commcheck._guard.model.journal import CallSequence
from commcheck._guard.model.modes import modes
from commcheck._guard.model.sites import Site
from commcheck._native.guard import Entry, State
from commcheck._torch.interception import Dispatched, Launch, source_of

if TYPE_CHECKING:
    from torch.distributed import Work


def pass_message(guard: RankGuard, call: Dispatched, launch: Launch, site: Site) -> None:
    if (facts := examine(guard, call)) is None:
        launch()
        return
    group, collectives, on_gloo, description = facts
    if call.peer is None:
        _receive_from_anybody(guard, group, call, launch, site, description, collectives)
        return
    if call.call == "recv" and call.extra[0] in group.open_receives:
        group.lose_order(call.extra[0])
    ends = (group.group_rank, call.peer) if call.call == "send" else (call.peer, group.group_rank)
    sequence = group.messages(collectives, *ends, call.extra[0])
    if sequence is None:
        guard.coverage.loose_receiver = True
        launch()
        return
    # NCCL's `send` returns before the message has left, and programs rely on that.
    hold = modes.strict and site.blocking and on_gloo
    with _turn(sequence, hold):
        entry = guard.number(sequence, description, site, State.PENDING if hold else State.IDLE)
        once = functools.cache(lambda: _launch(guard, entry, launch))
        (guard.hold if hold else guard.compare)(entry, once)
        digests = Digests(call, group.ranks, group.group_rank, on_gloo) if modes.data else None
        if digests and (call.call == "send" or not on_gloo):
            verify(guard, entry, digests, None, call.outputs)
            digests = None
        work = once()
    if work is None or not on_gloo:
        entry.state = State.UNSEEN
        guard.journal.refresh(entry)
        return
    followed = guard.works.follow(work, entry, group.reference, True)
    if digests:
        digests.claim_buffer(call.outputs[0])
        followed.then = guard.contained(
            verify, guard, entry, digests, None, call.outputs, modes.strict
        )


def _receive_from_anybody(
    guard: RankGuard,
    group: Group,
    call: Dispatched,
    launch: Launch,
    site: Site,
    description: Description,
    collectives: CallSequence,
) -> None:
    """It is compared afterwards, once its sender is known."""
    guard.coverage.loose_receiver = True
    tag = call.extra[0]
    # Receives that overlap may be waited for in another order than their messages came.
    if group.open_receives.setdefault(tag, call) is not call:
        group.lose_order(tag)
    work = launch()
    if work is None or collectives.backend != "gloo":
        group.lose_order(tag)
        return

    def compare() -> None:
        sender = source_of(work)
        if sequence := group.messages(collectives, sender, group.group_rank, tag):
            entry = guard.number(sequence, description, site, State.DONE)
            (guard.hold if modes.strict else guard.compare)(entry)
            if modes.data:
                digests = Digests(call._replace(peer=sender), group.ranks, group.group_rank, True)
                verify(guard, entry, digests, None, call.outputs, modes.strict)
        group.open_receives.pop(tag, None)

    unposted = Entry(collectives.subject(description, site), 0)
    unposted.settled, unposted.timeout = True, math.inf
    followed = guard.works.follow(work, unposted, group.reference, True)
    followed.then = guard.contained(compare)


@contextlib.contextmanager
def _turn(sequence: CallSequence, held: bool) -> Iterator[None]:
    """Threads must launch in the order of their numbers. A held call makes way for an `isend`."""
    caller = object()
    if not held:
        sequence.hurried.add(caller)
    try:
        with sequence.turn:
            yield
    finally:
        sequence.hurried.discard(caller)


def _launch(guard: RankGuard, entry: Entry, launch: Launch) -> Work | None:
    try:
        work = launch()
    except Exception as error:
        guard.explain(entry, error)
        raise
    entry.launched = True
    return work
