"""A round on each host first. Its lowest rank, the leader, then posts for it in the store."""

import functools
from collections.abc import Sequence
from typing import Any

from commcheck._base import process
from commcheck._native.host import SegmentRounds
from commcheck._protocol import (
    CLOSED,
    Membership,
    Record,
    Verdict,
    judge,
    pack_records,
    seal,
    unpack_records,
    unpack_verdict,
    unseal,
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
        return self.settle(waiter, self._follow(waiter, host, decide))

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
        verdict = self.post(waiter, self._party, pack_records(records), decide)
        if self.host is not None and (verdict is None or verdict.kind != CLOSED):
            self.host.publish(seal(verdict and verdict.pack(), str(self.number)))
        return verdict

    def published(self, host: SegmentRounds) -> Verdict | None:
        return unpack_verdict(unseal(host.published(), str(self.number)))

    def _lead(self, waiter: Waiter, host: SegmentRounds, decide: Decide) -> Verdict | None:
        if not waiter.wait(host.wait):
            return self.give_up(decide)
        return self.post_for_host(waiter, read_records(host, self.members.local_ranks), decide)

    def _follow(self, waiter: Waiter, host: SegmentRounds, decide: Decide) -> Verdict | None:
        waiter.wait(lambda seconds: host.wait_published(seconds) or self._decided_without_leader())
        # In a round that is decided, giving up only reads the store's copy of the verdict.
        return self.published(host) or self.give_up(decide)

    def _leader_is_stopped(self) -> bool:
        return process.STOPPED in self.watcher.neighbours(self.members.local_ranks[:1]).values()

    def _decided_without_leader(self) -> bool:
        """A leader that is stopped after it has posted must not make its followers late too."""
        if not self._leader_is_stopped():
            return False
        return self.client.run(lambda store: self.rounds.verdict(store, self.number)) is not None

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
