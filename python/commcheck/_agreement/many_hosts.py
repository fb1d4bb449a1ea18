"""Ranks meet on their host first. Each host's lowest rank then meets the others in the store."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from commcheck._agreement import process
from commcheck._agreement.one_host import read_records
from commcheck._agreement.record import Record, pack_records, seal, unpack_records, unseal
from commcheck._agreement.store import Connection
from commcheck._agreement.store_meeting import StoreMeeting
from commcheck._agreement.store_rounds import Decide
from commcheck._agreement.verdict import CLOSED, Verdict, judge, unpack_verdict

if TYPE_CHECKING:
    from commcheck._agreement.call import Call
    from commcheck._agreement.session import Session
    from commcheck._native.host import Rounds


class ManyHosts(StoreMeeting):
    suffix = "/calls"

    def __init__(self, session: Session, host: Rounds | None) -> None:
        super().__init__(session)
        self.host = host
        self.parties = len(session.hosts)
        self._party = session.hosts.index(session.local)
        self._hosts = [[session.ranks[place] for place in places] for places in session.hosts]

    def take_part(self, call: Call, signature: bytes, payload: bytes, source: int) -> Verdict:
        self.number += 1
        decide = functools.partial(self._decide, call.number, source)
        session, host = self.session, self.host
        if host is None:
            entry = pack_records({session.rank: Record(signature, payload, call.site)})
            return self.settle(call, self.post(call, self._party, entry, decide))
        host.post(signature, payload, call.site)
        if session.place == session.local[0]:
            return self.settle(call, self._lead(call, host, decide))
        return self.settle(call, self._follow(call, host, decide))

    def roll(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {
            rank: record.site.decode()
            for party, entry in entries.items()
            for rank, record in unpack_records(entry, self._hosts[party]).items()
        }

    def _lead(self, call: Call, host: Rounds, decide: Decide) -> Verdict | None:
        if not call.wait(host.wait):
            return self.give_up(decide)
        entry = pack_records(read_records(host, self.session.local_ranks))
        verdict = self.post(call, self._party, entry, decide)
        if verdict is None or verdict.kind != CLOSED:
            host.publish(seal(verdict and verdict.pack(), str(self.number)))
        return verdict

    def _follow(self, call: Call, host: Rounds, decide: Decide) -> Verdict | None:
        call.wait(lambda seconds: host.wait_published(seconds) or self._decided_without_leader())
        # In a round that is decided, giving up only reads the store's copy of the verdict.
        return unpack_verdict(unseal(host.published(), str(self.number))) or self.give_up(decide)

    def _decided_without_leader(self) -> bool:
        """A leader that is stopped after it has posted must not make its followers late too."""
        if process.STOPPED not in self.watcher.neighbours(self.session.local_ranks[:1]).values():
            return False
        return self.link.run(lambda store: self.rounds.verdict(store, self.number)) is not None

    def _decide(self, number: int, source: int, entries: dict[int, Any]) -> Verdict:
        return judge_hosts(self.session.ranks, self._hosts, entries, number, source)


def judge_hosts(
    ranks: Sequence[int],
    hosts: Sequence[Sequence[int]],
    entries: dict[int, Any],
    number: int,
    source: int,
) -> Verdict:
    records: dict[int, Record] = {}
    for party, members in enumerate(hosts):
        records.update(unpack_records(entries.get(party), members))
    return judge({rank: records[rank] for rank in ranks}, number, source)
