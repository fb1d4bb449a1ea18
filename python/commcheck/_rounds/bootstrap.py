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

from commcheck._base import log, process
from commcheck._base.deadline import Deadline
from commcheck._base.text import message, name_ranks, ranks_by_value, table_of
from commcheck._base.threads import Future
from commcheck._base.timings import timings
from commcheck._base.version import __version__
from commcheck._native import host
from commcheck._protocol.mismatch import odd_ones_out
from commcheck._protocol.verdict import CLOSED, DAMAGE, GO, INCOMPATIBLE, STALE, Verdict
from commcheck._rounds.hierarchy import ManyHosts
from commcheck._rounds.shared_memory import OneHost
from commcheck._rounds.store import StoreRounds
from commcheck._rounds.store_backed import StoreBackedRounds
from commcheck._status import questions
from commcheck._store.client import Connection, StoreLost

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator

# Raised whenever records, keys, the segment or the order of transfers change.
PROTOCOL = 3


class Bootstrap(StoreBackedRounds):
    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._looking: Future[None] | None = None

    def take_part(
        self, call: Call, signature: bytes, payload: bytes, source: int
    ) -> Sequence[bytes] | Verdict:
        while (verdict := self._attempt(call)).kind == STALE:
            pass
        if verdict.kind != GO:
            return verdict
        return self.comm.rounds.meet(call, signature, payload, source)

    def roll(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {self.comm.ranks[group_rank]: entry["site"] for group_rank, entry in entries.items()}

    def look_around(self) -> None:
        if self._looking is None or self._looking.wait(0):
            self._looking = self.link.start(self.watcher.meet_neighbours)

    def warn(self, call: Call) -> None:
        if self.number:
            super().warn(call)
        else:
            log.warn(f"commcheck: {call.title} is still waiting for the job's store")

    def leave(self, exit_reason: str) -> None:
        if self.number:
            super().leave(exit_reason)

    def stay_away(self, exit_reason: str) -> None:
        """Tells ranks that wait in their first call that this one has crashed before its own."""
        with contextlib.suppress(StoreLost):
            self.find_rounds()
            self.close_rounds(exit_reason)

    def find_rounds(self) -> None:
        if not self.has_met():
            self.comm.attempt = self.link.run(self._find_attempt)

    def _attempt(self, call: Call) -> Verdict:
        comm = self.comm
        self.number = 0
        if not comm.has_own_store():
            link = self.link
            try:
                comm.attempt = self._search(call)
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
                seats = next(each for each in _hosts(verdict) if comm.group_rank in each)
                segment = self._attach(verdict.message, seats)
            verdict = self._round(call, segment.token() if segment else f"alone {comm.group_rank}")
        finally:
            if segment:
                segment.unlink()
        if verdict.kind != GO:
            return verdict

        comm.settle_on(_hosts(verdict))
        comm.store_host = next(iter(verdict.ranks), None)
        rounds = None
        if segment and len(comm.local) > 1:
            rounds = host.SegmentRounds(
                segment, [seats.index(group_rank) for group_rank in comm.local]
            )
        if rounds and len(comm.hosts) == 1:
            comm.rounds = OneHost(comm, rounds)
        else:
            comm.rounds = ManyHosts(comm, rounds)
        return verdict

    def _search(self, call: Call) -> str:
        link = self.link
        search = link.start(self._find_attempt)
        call.wait(lambda seconds: search.wait(seconds) or link.ended)
        if link.ended or not search.wait(timings.report):
            raise StoreLost(link.lost or "it gave no answer")
        return search.result()

    def _round(self, call: Call, group_rank: object) -> Verdict:
        """Ranks that name the same place are put on one host."""
        self.number += 1
        entry = {
            "protocol": PROTOCOL,
            "version": __version__,
            "site": call.site.decode(),
            "place": group_rank,
            "hosts_store": self.number == 2 and self.watcher.hosts_store(),
        }
        verdict = self.post(call, self.comm.group_rank, entry, lambda all: self._decide(call, all))
        if self.number == 1:
            self.look_around()
        if verdict is not None and verdict.kind == GO:
            call.note_all_present()
        return self.settle(call, verdict)

    def _decide(self, call: Call, entries: dict[int, Any]) -> Verdict:
        ranks = self.comm.ranks
        if damaged := [rank for group_rank, rank in enumerate(ranks) if group_rank not in entries]:
            text = f"{call.title}: the greeting of {name_ranks(damaged)} changed in the store"
            return Verdict(DAMAGE, (), damaged, message(text, []))
        if odd := odd_ones_out({ranks[p]: entry["protocol"] for p, entry in entries.items()}):
            text = f"{call.title}: incompatible commcheck version on {name_ranks(odd)}"
            versions = {
                ranks[group_rank]: f"commcheck {entry['version']}, protocol {entry['protocol']}"
                for group_rank, entry in entries.items()
            }
            lines = [*table_of(versions), "  Install the same version everywhere."]
            return Verdict(INCOMPATIBLE, (), odd, message(text, lines))
        hosts = ranks_by_value(
            {group_rank: entry["place"] for group_rank, entry in entries.items()}
        ).values()
        store_host = [
            ranks[group_rank] for group_rank, entry in entries.items() if entry["hosts_store"]
        ]
        return Verdict(GO, [_pack_hosts(list(hosts))], store_host, uuid.uuid4().hex)

    def _attach(self, nonce: str, seats: list[int]) -> host.Segment | None:
        if len(seats) == 1:
            return None
        board_bytes = (128 << 10) + 256 * self.comm.size
        try:
            name = f"/commcheck-{nonce}-{seats[0]}"
            return host.Segment(name, len(seats), seats.index(self.comm.group_rank), board_bytes)
        except OSError as error:
            log.logger.info("commcheck takes the store route: no shared memory (%s)", error)
            return None

    def _find_attempt(self, store: Connection) -> str:
        comm = self.comm
        while not self.watcher.registered.wait(0.05):
            if self.link.lost:
                raise StoreLost(self.link.lost)
        hint = f"{comm.key}/attempt"

        def hinted() -> int:
            return int(value) if (value := store.peek(hint)).isdigit() else 0

        attempt = hinted()
        while True:
            rounds = StoreRounds(f"{comm.key}/{attempt}", comm.size)
            if store.add(f"{rounds.prefix}/seat/{comm.group_rank}", 1) == 1:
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
        answered = questions.ask(store, me, [int(rank)], {}, Deadline(timings.answer))
        status = answered.get(int(rank)) or questions.read_registration(store, int(rank))
        if status is None or status.mailbox != mailbox:
            return False
        if answered:
            return not status.answer["destroyed"]
        if (state := status.who.state(me)) == process.DEAD:
            return not status.who.predates(me)
        return state is not None and not status.exit_reason  # it is only slow to answer


def release(store: Connection, comm: Communicator, attempt: str, last_round: int) -> None:
    """Gives up a rank's seat. The last to do so deletes the attempt, which a later run can use."""
    store.delete(f"{attempt}/seat/{comm.group_rank}")
    if store.add(f"{attempt}/released", 1) != comm.size:
        return
    calls = StoreRounds(attempt + ManyHosts.suffix, len(comm.hosts))
    if len(comm.hosts) > 1:
        calls.remove(store, range(max(1, last_round - 3), last_round + 3))
    for key in ("report", "reporter"):
        store.delete(f"{calls.prefix}/{key}")
    store.delete(f"{comm.key}/alive")
    store.delete(f"{attempt}/released")
    # The first verdict goes last: while it stands, newcomers take the attempt for stale.
    StoreRounds(attempt, comm.size).remove(store, (2, 1))


def _pack_hosts(hosts: list[list[int]]) -> bytes:
    """Every rank reads this, so the usual layouts must take a few bytes at any size."""
    leaders = sorted(
        (group_rank, group_ranks[0]) for group_ranks in hosts for group_rank in group_ranks
    )
    return zlib.compress(
        json.dumps([group_rank - leader for group_rank, leader in leaders]).encode()
    )


def _hosts(verdict: Verdict) -> list[list[int]]:
    distances = json.loads(zlib.decompress(verdict.payloads[0]))
    return list(
        ranks_by_value(
            {group_rank: group_rank - far for group_rank, far in enumerate(distances)}
        ).values()
    )
