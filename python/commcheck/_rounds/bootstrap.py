"""A group's first checked call: its ranks find each other, and learn who shares memory.

Records of dead ranks can complete the first round but never the second, which needs every rank to
have read the first one's verdict. The ranks of a host make the second in their segment, so that the
store hears only from their leader. The keys and entries of the rounds in the store must stay
readable by every release: it is how ranks find out that their versions differ.
"""

import contextlib
import functools
import json
import socket
import uuid
import zlib
from collections.abc import Iterator
from typing import Any

from commcheck._base import (
    Deadline,
    Future,
    __version__,
    log,
    message,
    name_ranks,
    process,
    ranks_by_value,
    settings,
    table_of,
    timings,
)
from commcheck._native import host
from commcheck._protocol import (
    DAMAGE,
    GO,
    INCOMPATIBLE,
    STALE,
    Membership,
    Verdict,
    odd_ones_out,
    sign,
)
from commcheck._rounds.attempts import take_seat
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.hierarchy import HierarchicalRounds
from commcheck._rounds.interface import Rounds, Waiter
from commcheck._rounds.links import LinkRounds
from commcheck._rounds.shared_memory import SharedMemoryRounds, read_records
from commcheck._rounds.store import StoreRounds
from commcheck._rounds.store_backed import StoreBackedRounds
from commcheck._rounds.topology import MOST_IN_MESH, Topology
from commcheck._rounds.wiring import Wiring, listen
from commcheck._store import Connection, StoreLost, is_gloos_network, own_addresses

# Raised whenever records, keys, the segment, pickled helpers or the order of transfers change.
PROTOCOL = 6

_ON_HOST = sign(call="the first round on a host")


class Bootstrap(StoreBackedRounds):
    """A group's rounds until `run` has returned the lasting ones."""

    def __init__(self, members: Membership, store: GroupStore, tree_only: bool = False) -> None:
        super().__init__(members, store, parties=members.size)
        self._tree_only = tree_only
        self._listeners: list[socket.socket] = []
        self._on_gloos_network = False
        self._looking: Future[None] | None = None
        self._releases_differ = False

    @property
    def rounds(self) -> StoreRounds:
        """Every release counts both rounds together, once the first has found that they differ."""
        return StoreRounds(self.store.prefix, self.members.size, self._releases_differ)

    def run(self, waiter: Waiter) -> Rounds | Verdict:
        """The rounds that suit the group's hosts, or the verdict that says why there are none."""
        while True:
            try:
                outcome = self.with_store(waiter, lambda: self._attempt(waiter))
            finally:
                while self._listeners:
                    self._listeners.pop().close()
            if isinstance(outcome, Rounds) or outcome.kind != STALE:
                return outcome
            # Dead ranks may have completed the first round, before the new ones had registered.
            if self._looking is not None:
                self._looking.wait(timings.store_request)
            self.watcher.knows_neighbours = False

    def arrived(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {
            self.members.ranks[index]: entry["site"] for index, entry in entries.items() if entry
        }

    def find_neighbours(self) -> None:
        if not self.watcher.knows_neighbours and (self._looking is None or self._looking.wait(0)):
            self._looking = self.client.start(self.watcher.find_neighbours)

    def warn(self, waiter: Waiter) -> None:
        if self.number:
            super().warn(waiter)
        else:
            log.warn(f"commcheck: {waiter.title} is still waiting for the job's store")

    def leave(self, exit_reason: str) -> None:
        if self.number:
            super().leave(exit_reason)

    def announce_crash(self, exit_reason: str) -> None:
        """Tells ranks that wait in their first call that this one has crashed before its own."""
        if not self.store.prefix:
            with contextlib.suppress(StoreLost):
                self.find_prefix()
                self.close_rounds(exit_reason)

    def find_prefix(self) -> None:
        if not self.store.prefix:
            self.store.attempt = self.client.run(self._find_attempt)

    def _attempt(self, waiter: Waiter) -> Rounds | Verdict:
        me = self.members.group_rank
        self.number, self.host = 0, None
        if not self.store.has_moved:
            client = self.client
            try:
                self.store.attempt = self._await_attempt(waiter)
            except StoreLost:
                if not self.may_retry(client, posted=False):
                    raise
                return Verdict(STALE)

        verdict = self._round(waiter, 1, process.memory_domain())
        if verdict.kind not in (GO, INCOMPATIBLE):
            return verdict
        self._releases_differ = verdict.kind == INCOMPATIBLE
        hosts = _unpack_hosts(verdict) if verdict.kind == GO else [[me]]
        seats = next(each for each in hosts if me in each)
        name, segment = f"/commcheck-{verdict.message}-{seats[0]}", None
        if len(hosts) > 1:
            self._listen(waiter, leads=me == seats[0])
        if entries := self._meet_on_host(waiter, name, seats):
            verdict = self._round_of_host(waiter, entries)
        else:
            with self._attach(f"{name}-again", seats) as segment:
                if segment is None and len(seats) > 1:
                    self._listen(waiter, leads=True)
                verdict = self._round(waiter, 2, segment.token() if segment else f"alone {me}")
        if verdict.kind != GO:
            return verdict

        members = self.members.on_hosts(_unpack_hosts(verdict))
        self.store.host = next(iter(verdict.ranks), None)
        local = self.host
        if segment and len(members.local) > 1:
            local = host.SegmentRounds(segment, [seats.index(index) for index in members.local])
        if local and len(members.hosts) == 1:
            self.client.drop_spares()
            return SharedMemoryRounds(members, self.store, local)
        listeners, on_gloos_network = json.loads(zlib.decompress(verdict.payloads[1]))
        if not (table := dict(listeners)):
            return HierarchicalRounds(members, self.store, local)
        self.client.drop_spares()
        topology = Topology(members.hosts, self._tree_only)
        wiring = Wiring(me, verdict.message.encode(), topology, table, self._listeners)
        self._listeners = []
        return LinkRounds(members, self.store, local, topology, wiring, on_gloos_network)

    def _listen(self, waiter: Waiter, leads: bool) -> None:
        in_mesh = self.members.size <= MOST_IN_MESH and not self._tree_only
        if self._listeners or not (leads or in_mesh) or not settings.allows_links():
            return
        client, limit = self.client, Deadline(timings.link_setup)
        found = Future(lambda: own_addresses(client), deferred=True)  # it may ask DNS
        waiter.wait(lambda seconds: found.wait(seconds) or limit.expired)
        if found.has_thread and found.wait(0):
            self._listeners = listen(addresses := found.result())
        if self._listeners and in_mesh:
            same = Future(lambda: is_gloos_network(addresses), deferred=True)
            self._on_gloos_network = (
                same.has_thread and same.wait(timings.own_name) and same.result()
            )

    def _await_attempt(self, waiter: Waiter) -> str:
        client = self.client
        search = client.start(self._find_attempt)
        waiter.wait(lambda seconds: search.wait(seconds) or client.ended)
        if client.ended or not search.wait(timings.report):
            raise StoreLost(client.lost or "it gave no answer")
        return search.result()

    def _entry(self, waiter: Waiter, memory: object) -> dict[str, object]:
        """Ranks that name the same `memory` are put on one host."""
        return {
            "protocol": PROTOCOL,
            "version": __version__,
            "site": waiter.site.decode(),
            "memory": memory,
            "hosts_store": self.number == 2 and self.watcher.hosts_store(),
            "listens": [listener.getsockname()[:2] for listener in self._listeners],
            "links": settings.allows_links(),
            "on_gloos_network": self._on_gloos_network,
        }

    def _round(self, waiter: Waiter, number: int, memory: object) -> Verdict:
        """One in which each rank posts for itself."""
        self.number = number
        own = {self.members.group_rank: self._entry(waiter, memory)}
        verdict = self.post(waiter, own, functools.partial(self._decide, waiter))
        all_present = verdict is not None and verdict.kind == GO
        if self.number == 1 and not self.watcher.knows_neighbours:
            is_job = all_present and self.members.size == self.watcher.world_size
            self._looking = self.client.start(lambda s: self.watcher.find_neighbours(s, is_job))
        if all_present:
            waiter.note_all_present()
        return self.settle(waiter, verdict)

    def _meet_on_host(self, waiter: Waiter, name: str, seats: list[int]) -> dict[int, Any]:
        """The entry of each seat, or none on any of them: they may not share memory after all."""
        self.number = 2
        with self._attach(name, seats) as segment:
            if segment is None:
                return {}
            local = self.host = host.SegmentRounds(segment, list(range(len(seats))))
            local.post(_ON_HOST, json.dumps(self._entry(waiter, name)).encode(), waiter.site)
            limit = Deadline(
                min(timings.host_setup, max(waiter.remaining, timings.least_round) / 2)
            )
            waiter.wait(lambda s: local.wait(min(s, limit.remaining)) or limit.expired)
            if local.give_up():
                self.host = None
                return {}
        records = read_records(local, seats)
        return {seat: json.loads(record.payload or "null") for seat, record in records.items()}

    def _round_of_host(self, waiter: Waiter, entries: dict[int, Any]) -> Verdict:
        assert self.host is not None
        decide, verdict = functools.partial(self._decide, waiter), None
        if len(entries) == self.members.size:
            verdict = decide(entries)
        elif self.members.group_rank == min(entries):
            # Its own entry goes last, since that one is blamed if the post comes too late.
            verdict = self.post(waiter, dict(reversed(entries.items())), decide)
        else:
            verdict = self.follow(waiter, self.host, decide)
        if verdict is not None and verdict.kind == GO:
            waiter.note_all_present()
        return self.settle(waiter, verdict)

    def _decide(self, waiter: Waiter, entries: dict[int, Any]) -> Verdict:
        ranks = self.members.ranks
        if damaged := [rank for index, rank in enumerate(ranks) if not entries.get(index)]:
            text = f"{waiter.title}: the greeting of {name_ranks(damaged)} changed on its way"
            return Verdict(DAMAGE, (), damaged, message(text, []))
        if odd := odd_ones_out({ranks[i]: entry["protocol"] for i, entry in entries.items()}):
            text = f"{waiter.title}: incompatible commcheck version on {name_ranks(odd)}"
            versions = {
                ranks[group_rank]: f"commcheck {entry['version']}, protocol {entry['protocol']}"
                for group_rank, entry in entries.items()
            }
            lines = [*table_of(versions), "  Install the same version everywhere."]
            return Verdict(INCOMPATIBLE, (), odd, message(text, lines))
        hosts = ranks_by_value({i: entry["memory"] for i, entry in entries.items()}).values()
        store_host = [ranks[i] for i, entry in entries.items() if entry["hosts_store"]]
        table = {}
        if len(hosts) > 1 and all(entry["links"] for entry in entries.values()):
            offered = {i: entry["listens"] for i, entry in entries.items() if entry["listens"]}
            table = Topology(sorted(map(sorted, hosts)), self._tree_only).needed(offered)
        links = [*table.items()], all(entry["on_gloos_network"] for entry in entries.values())
        packed = [_pack_hosts(list(hosts)), zlib.compress(json.dumps(links).encode())]
        # The message names the segments after the first round. After the second it is the token.
        return Verdict(GO, packed, store_host, uuid.uuid4().hex)

    @contextlib.contextmanager
    def _attach(self, name: str, seats: list[int]) -> Iterator[host.Segment | None]:
        """The segment has its name for this long."""
        segment, size = None, self.members.size
        try:
            if len(seats) > 1:
                seat = seats.index(self.members.group_rank)
                segment = host.Segment(name, len(seats), seat, (128 << 10) + 256 * size)
        except OSError as error:
            log.logger.info("commcheck takes the store route: no shared memory (%s)", error)
        try:
            yield segment
        finally:
            if segment:
                segment.unlink()

    def _find_attempt(self, store: Connection) -> str:
        if not self.watcher.await_registration():
            raise StoreLost(self.client.lost)
        return take_seat(store, self.members, self.watcher.who)


def _pack_hosts(hosts: list[list[int]]) -> bytes:
    """Every rank reads this, so the usual layouts must take a few bytes at any size."""
    distances = sorted((index, index - each[0]) for each in hosts for index in each)
    return zlib.compress(json.dumps([distance for _, distance in distances]).encode())


def _unpack_hosts(verdict: Verdict) -> list[list[int]]:
    distances = json.loads(zlib.decompress(verdict.payloads[0]))
    leaders = {index: index - distance for index, distance in enumerate(distances)}
    return list(ranks_by_value(leaders).values())
