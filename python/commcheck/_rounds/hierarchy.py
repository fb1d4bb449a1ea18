"""A round on each host first. Its lowest rank, the leader, then posts for it in the store."""

import functools
from collections.abc import Sequence
from typing import Any

from commcheck._native.host import SegmentRounds
from commcheck._protocol import (
    Membership,
    Record,
    Verdict,
    judge,
    pack_records,
    unpack_records,
)
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.interface import Waiter
from commcheck._rounds.shared_memory import read_records
from commcheck._rounds.store import Decide
from commcheck._rounds.store_backed import StoreBackedRounds
from commcheck._store import Connection


class HierarchicalRounds(StoreBackedRounds):
    suffix = "/calls"

    def __init__(self, members: Membership, store: GroupStore, host: SegmentRounds | None) -> None:
        super().__init__(members, store, parties=len(members.hosts))
        self.host = host
        self._party = members.hosts.index(members.local)
        self._hosts = [[members.ranks[index] for index in each] for each in members.hosts]

    def take_part(self, waiter: Waiter, signature: bytes, payload: bytes, source: int) -> Verdict:
        self.number += 1
        decide = functools.partial(self._decide, waiter.number, source)
        members, host = self.members, self.host
        if host is None:
            records = {members.rank: Record(signature, payload, waiter.site)}
            return self.settle(waiter, self.post_for_host(waiter, records, decide))
        host.post(signature, payload, waiter.site)
        if members.group_rank == members.local[0]:
            return self.settle(waiter, self._lead(waiter, host, decide))
        return self.settle(waiter, self.follow(waiter, host, decide))

    def arrived(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {
            rank: record.site.decode()
            for party, entry in entries.items()
            for rank, record in unpack_records(entry, self._hosts[party]).items()
        }

    def post_for_host(
        self, waiter: Waiter, records: dict[int, Record], decide: Decide
    ) -> Verdict | None:
        return self.post(waiter, {self._party: pack_records(records)}, decide)

    def _lead(self, waiter: Waiter, host: SegmentRounds, decide: Decide) -> Verdict | None:
        if not waiter.wait(host.wait):
            return self.give_up(decide)
        return self.post_for_host(waiter, read_records(host, self.members.local_ranks), decide)

    def _decide(self, number: int, source: int, entries: dict[int, Any]) -> Verdict:
        return judge_hosts(self.members.ranks, self._hosts, entries, number, source)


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
