"""Ranks meet on their host first. Each host's lowest rank then meets the others in the store."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from commcheck._base import process
from commcheck._protocol.codec import seal, unseal
from commcheck._protocol.record import Record, pack_records, unpack_records
from commcheck._protocol.verdict import CLOSED, Verdict, judge, unpack_verdict
from commcheck._rounds.shared_memory import read_records
from commcheck._rounds.store import Decide
from commcheck._rounds.store_backed import StoreBackedRounds
from commcheck._store.client import Connection

if TYPE_CHECKING:
    from commcheck._comm.call import Call
    from commcheck._comm.communicator import Communicator
    from commcheck._native.host import SegmentRounds


class ManyHosts(StoreBackedRounds):
    suffix = "/calls"

    def __init__(self, comm: Communicator, host: SegmentRounds | None) -> None:
        super().__init__(comm)
        self.host = host
        self.parties = len(comm.hosts)
        self._party = comm.hosts.index(comm.local)
        self._hosts = [
            [comm.ranks[group_rank] for group_rank in group_ranks] for group_ranks in comm.hosts
        ]

    def take_part(self, call: Call, signature: bytes, payload: bytes, source: int) -> Verdict:
        self.number += 1
        decide = functools.partial(self._decide, call.number, source)
        comm, host = self.comm, self.host
        if host is None:
            entry = pack_records({comm.rank: Record(signature, payload, call.site)})
            return self.settle(call, self.post(call, self._party, entry, decide))
        host.post(signature, payload, call.site)
        if comm.group_rank == comm.local[0]:
            return self.settle(call, self._lead(call, host, decide))
        return self.settle(call, self._follow(call, host, decide))

    def roll(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {
            rank: record.site.decode()
            for party, entry in entries.items()
            for rank, record in unpack_records(entry, self._hosts[party]).items()
        }

    def _lead(self, call: Call, host: SegmentRounds, decide: Decide) -> Verdict | None:
        if not call.wait(host.wait):
            return self.give_up(decide)
        entry = pack_records(read_records(host, self.comm.local_ranks))
        verdict = self.post(call, self._party, entry, decide)
        if verdict is None or verdict.kind != CLOSED:
            host.publish(seal(verdict and verdict.pack(), str(self.number)))
        return verdict

    def _follow(self, call: Call, host: SegmentRounds, decide: Decide) -> Verdict | None:
        call.wait(lambda seconds: host.wait_published(seconds) or self._decided_without_leader())
        # In a round that is decided, giving up only reads the store's copy of the verdict.
        return unpack_verdict(unseal(host.published(), str(self.number))) or self.give_up(decide)

    def _decided_without_leader(self) -> bool:
        """A leader that is stopped after it has posted must not make its followers late too."""
        if process.STOPPED not in self.watcher.neighbours(self.comm.local_ranks[:1]).values():
            return False
        return self.link.run(lambda store: self.rounds.verdict(store, self.number)) is not None

    def _decide(self, number: int, source: int, entries: dict[int, Any]) -> Verdict:
        return judge_hosts(self.comm.ranks, self._hosts, entries, number, source)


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
