"""A group's first checked call: its ranks find each other, and learn who shares memory.

Keys outlive restarts and group names repeat, so ranks meet in numbered attempts. A rank that finds
its seat taken knows that the attempt is from an earlier run, marks it stale, and all move on.
Records of dead ranks can complete the first round but never the second, which needs every rank to
have read the first one's verdict. The keys and entries used here must stay readable by every
release: it is how ranks find out that their versions differ.
"""

from __future__ import annotations

import contextlib
import json
import uuid
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from commcheck import _clock, _log
from commcheck._agreement import inquiry, process, questions
from commcheck._agreement.many_hosts import ManyHosts
from commcheck._agreement.one_host import OneHost
from commcheck._agreement.store import Connection, StoreLost
from commcheck._agreement.store_meeting import StoreMeeting
from commcheck._agreement.store_rounds import StoreRounds
from commcheck._agreement.verdict import (
    CLOSED,
    DAMAGE,
    GO,
    INCOMPATIBLE,
    STALE,
    Verdict,
    odd_ones_out,
)
from commcheck._agreement.workers import Job
from commcheck._native import host
from commcheck._version import __version__
from commcheck._wording import group_ranks, message, name_ranks, table_of

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.session import Session

# Raised whenever records, keys, the segment or the order of transfers change.
PROTOCOL = 3


class Handshake(StoreMeeting):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._looking: Job[None] | None = None

    def take_part(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        while (verdict := self._attempt(call)).kind == STALE:
            pass
        if verdict.kind != GO:
            return verdict
        return self.session.meeting.meet(call, signature, payload, source)

    def roll(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {self.session.ranks[place]: entry["site"] for place, entry in entries.items()}

    def look_around(self) -> None:
        if self._looking is None or self._looking.wait(0):
            self._looking = self.link.start(self.watcher.meet_neighbours)

    def warn(self, call: Call) -> None:
        if self.number:
            super().warn(call)
        else:
            _log.warn(f"commcheck: {call.title} is still waiting for the job's store")

    def leave(self, farewell: str) -> None:
        if self.number:
            super().leave(farewell)

    def stay_away(self, farewell: str) -> None:
        """Tells ranks that wait in their first call that this one has crashed before its own."""
        with contextlib.suppress(StoreLost):
            self.find_rounds()
            self.close_rounds(farewell)

    def find_rounds(self) -> None:
        if not self.has_met():
            self.session.attempt = self.link.run(self._find_attempt)

    def _attempt(self, call: Call) -> Verdict:
        session = self.session
        self.number = 0
        if not session.has_own_store():
            link = self.link
            try:
                session.attempt = self._search(call)
            except StoreLost:
                if not self.may_retry(link, posted=False):
                    raise
                self.reach_store(call)
                return Verdict(STALE)

        verdict = self._round(call, process.memory_domain())
        if verdict.kind not in (GO, INCOMPATIBLE):
            return verdict
        segment, seats = None, []
        try:
            if verdict.kind == GO:
                seats = next(each for each in _hosts(verdict) if session.place in each)
                segment = self._attach(verdict.message, seats)
            verdict = self._round(call, segment.token() if segment else f"alone {session.place}")
        finally:
            if segment:
                segment.unlink()
        if verdict.kind != GO:
            return verdict

        session.settle_on(_hosts(verdict))
        session.store_host = next(iter(verdict.ranks), None)
        rounds = None
        if segment and len(session.local) > 1:
            rounds = host.Rounds(segment, [seats.index(place) for place in session.local])
        if rounds and len(session.hosts) == 1:
            session.meeting = OneHost(session, rounds)
        else:
            session.meeting = ManyHosts(session, rounds)
        return verdict

    def _search(self, call: Call) -> str:
        link = self.link
        search = link.start(self._find_attempt)
        call.wait(lambda seconds: search.wait(seconds) or link.ended)
        if link.ended or not search.wait(inquiry.REPORT_WAIT):
            raise StoreLost(link.lost or "it gave no answer")
        return search.result()

    def _round(self, call: Call, place: object) -> Verdict:
        """Ranks that name the same place are put on one host."""
        self.number += 1
        entry = {
            "protocol": PROTOCOL,
            "version": __version__,
            "site": call.site.decode(),
            "place": place,
            "hosts_store": self.number == 2 and self.watcher.hosts_store(),
        }
        verdict = self.post(call, self.session.place, entry, lambda all: self._decide(call, all))
        if self.number == 1:
            self.look_around()
        if verdict is not None and verdict.kind == GO:
            call.note_all_present()
        return self.settle(call, verdict)

    def _decide(self, call: Call, entries: dict[int, Any]) -> Verdict:
        ranks = self.session.ranks
        if damaged := [rank for place, rank in enumerate(ranks) if place not in entries]:
            text = f"{call.title}: the greeting of {name_ranks(damaged)} changed in the store"
            return Verdict(DAMAGE, (), damaged, message(text, []))
        if odd := odd_ones_out({ranks[p]: entry["protocol"] for p, entry in entries.items()}):
            text = f"{call.title}: incompatible commcheck version on {name_ranks(odd)}"
            versions = {
                ranks[place]: f"commcheck {entry['version']}, protocol {entry['protocol']}"
                for place, entry in entries.items()
            }
            lines = [*table_of(versions), "  Install the same version everywhere."]
            return Verdict(INCOMPATIBLE, (), odd, message(text, lines))
        hosts = group_ranks({place: entry["place"] for place, entry in entries.items()}).values()
        store_host = [ranks[place] for place, entry in entries.items() if entry["hosts_store"]]
        return Verdict(GO, [_pack_hosts(list(hosts))], store_host, uuid.uuid4().hex)

    def _attach(self, nonce: str, seats: list[int]) -> host.Segment | None:
        if len(seats) == 1:
            return None
        board_bytes = (128 << 10) + 256 * self.session.size
        try:
            name = f"/commcheck-{nonce}-{seats[0]}"
            return host.Segment(name, len(seats), seats.index(self.session.place), board_bytes)
        except OSError as error:
            _log.logger.info("commcheck takes the store route: no shared memory (%s)", error)
            return None

    def _find_attempt(self, store: Connection) -> str:
        session = self.session
        while not self.watcher.registered.wait(0.05):
            if self.link.lost:
                raise StoreLost(self.link.lost)
        hint = f"{session.key}/attempt"

        def hinted() -> int:
            return int(value) if (value := store.peek(hint)).isdigit() else 0

        attempt = hinted()
        while True:
            rounds = StoreRounds(f"{session.key}/{attempt}", session.size)
            if store.add(f"{rounds.prefix}/seat/{session.place}", 1) == 1:
                verdict = rounds.verdict(store, 1)
                # A mark of staleness may have been deleted with the attempt, but not the hint.
                if verdict is None and hinted() <= attempt:
                    return rounds.prefix
                if verdict and verdict.kind == CLOSED and self._of_this_run(store, verdict):
                    return rounds.prefix
            attempt += 1
            if hinted() < attempt:
                store.set(hint, b"%d" % attempt)
            for number in (1, 2):
                rounds.propose(store, number, Verdict(STALE))

    def _of_this_run(self, store: Connection, closure: Verdict) -> bool:
        """Whether this rank is late for a closed attempt, rather than early after a restart."""
        rank, mailbox = closure.message.split()
        me = self.watcher.who
        answered = questions.ask(store, me, [int(rank)], {}, _clock.now() + inquiry.PATIENCE)
        status = answered.get(int(rank)) or questions.read_registration(store, int(rank))
        if status is None or status.mailbox != mailbox:
            return False
        if answered:
            return not status.answer["destroyed"]
        if (state := status.who.state(me)) == process.DEAD:
            return not status.who.predates(me)
        return state is not None and not status.farewell  # it is only slow to answer


def release(store: Connection, session: Session, attempt: str, last_round: int) -> None:
    """Gives up a rank's seat. The last to do so deletes the attempt, which a later run can use."""
    store.delete(f"{attempt}/seat/{session.place}")
    if store.add(f"{attempt}/released", 1) != session.size:
        return
    calls = StoreRounds(attempt + ManyHosts.suffix, len(session.hosts))
    if len(session.hosts) > 1:
        calls.remove(store, range(max(1, last_round - 3), last_round + 3))
    for key in ("report", "reporter"):
        store.delete(f"{calls.prefix}/{key}")
    store.delete(f"{session.key}/alive")
    store.delete(f"{attempt}/released")
    # The first verdict goes last: while it stands, newcomers take the attempt for stale.
    StoreRounds(attempt, session.size).remove(store, (2, 1))


def _pack_hosts(hosts: list[list[int]]) -> bytes:
    """Every rank reads this, so the usual layouts must take a few bytes at any size."""
    leaders = sorted((place, places[0]) for places in hosts for place in places)
    return zlib.compress(json.dumps([place - leader for place, leader in leaders]).encode())


def _hosts(verdict: Verdict) -> list[list[int]]:
    distances = json.loads(zlib.decompress(verdict.payloads[0]))
    return list(group_ranks({place: place - far for place, far in enumerate(distances)}).values())
