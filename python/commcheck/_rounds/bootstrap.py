"""A group's first checked call: its ranks find each other, and learn who shares memory.

Keys outlive restarts and group names repeat, so ranks use numbered attempts. A rank that finds
its seat taken knows that the attempt is from an earlier run, marks it stale, and all move on.
Records of dead ranks can complete the first round but never the second, which needs every rank to
have read the first one's verdict. The keys and entries used here must stay readable by every
release: it is how ranks find out that their versions differ.
"""

import contextlib
import functools
import json
import socket
import uuid
import zlib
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
    CLOSED,
    DAMAGE,
    GO,
    INCOMPATIBLE,
    STALE,
    Membership,
    Verdict,
    odd_ones_out,
)
from commcheck._rounds.group_store import GroupStore
from commcheck._rounds.hierarchy import HierarchicalRounds
from commcheck._rounds.interface import Rounds, Waiter
from commcheck._rounds.links import END_KEYS, LinkRounds
from commcheck._rounds.shared_memory import SharedMemoryRounds
from commcheck._rounds.store import StoreRounds
from commcheck._rounds.store_backed import StoreBackedRounds
from commcheck._rounds.topology import MOST_IN_MESH, Topology
from commcheck._rounds.wiring import Wiring, listen
from commcheck._status import questions
from commcheck._store import Connection, StoreLost, elect, own_addresses

# Raised whenever records, keys, the segment, pickled helpers or the order of transfers change.
PROTOCOL = 6


class Bootstrap(StoreBackedRounds):
    """A group's rounds until `run` has returned the lasting ones."""

    def __init__(self, members: Membership, store: GroupStore, tree_only: bool = False) -> None:
        super().__init__(members, store, parties=members.size)
        self._tree_only = tree_only
        self._listeners: list[socket.socket] = []
        self._looking: Future[None] | None = None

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

    def arrived(self, store: Connection, number: int) -> dict[int, str]:
        entries = self.rounds.punctual(store, number)
        return {self.members.ranks[index]: entry["site"] for index, entry in entries.items()}

    def find_neighbours(self) -> None:
        if self._looking is None or self._looking.wait(0):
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
        self.number = 0
        if not self.store.has_moved:
            client = self.client
            try:
                self.store.attempt = self._await_attempt(waiter)
            except StoreLost:
                if not self.may_retry(client, posted=False):
                    raise
                return Verdict(STALE)

        verdict = self._round(waiter, process.memory_domain())
        if verdict.kind not in (GO, INCOMPATIBLE):
            return verdict
        segment, seats = None, []
        try:
            if verdict.kind == GO:
                seats = next(each for each in _unpack_hosts(verdict) if me in each)
                segment = self._attach(verdict.message, seats)
                if segment is None or len(seats) < self.members.size:
                    self._listen(waiter, leads=segment is None or me == seats[0])
            verdict = self._round(waiter, segment.token() if segment else f"alone {me}")
        finally:
            if segment:
                segment.unlink()
        if verdict.kind != GO:
            return verdict

        members = self.members.on_hosts(_unpack_hosts(verdict))
        self.store.host = next(iter(verdict.ranks), None)
        local = None
        if segment and len(members.local) > 1:
            local = host.SegmentRounds(segment, [seats.index(index) for index in members.local])
        if local and len(members.hosts) == 1:
            self.client.drop_spares()
            return SharedMemoryRounds(members, self.store, local)
        if not (table := dict(json.loads(zlib.decompress(verdict.payloads[1])))):
            return HierarchicalRounds(members, self.store, local)
        self.client.drop_spares()
        topology = Topology(members.hosts, self._tree_only)
        wiring = Wiring(me, verdict.message.encode(), topology, table, self._listeners)
        self._listeners = []
        return LinkRounds(members, self.store, local, topology, wiring)

    def _listen(self, waiter: Waiter, leads: bool) -> None:
        in_mesh = self.members.size <= MOST_IN_MESH and not self._tree_only
        if (leads or in_mesh) and settings.allows_links():
            client, limit = self.client, Deadline(timings.link_setup)
            found = Future(lambda: own_addresses(client), deferred=True)  # it may ask DNS
            waiter.wait(lambda seconds: found.wait(seconds) or limit.expired)
            if found.has_thread and found.wait(0):
                self._listeners = listen(found.result())

    def _await_attempt(self, waiter: Waiter) -> str:
        client = self.client
        search = client.start(self._find_attempt)
        waiter.wait(lambda seconds: search.wait(seconds) or client.ended)
        if client.ended or not search.wait(timings.report):
            raise StoreLost(client.lost or "it gave no answer")
        return search.result()

    def _round(self, waiter: Waiter, memory: object) -> Verdict:
        """Ranks that name the same `memory` are put on one host."""
        self.number += 1
        entry = {
            "protocol": PROTOCOL,
            "version": __version__,
            "site": waiter.site.decode(),
            "memory": memory,
            "hosts_store": self.number == 2 and self.watcher.hosts_store(),
            "listens": [listener.getsockname()[:2] for listener in self._listeners],
            "links": settings.allows_links(),
        }
        verdict = self.post(
            waiter, self.members.group_rank, entry, functools.partial(self._decide, waiter)
        )
        if self.number == 1:
            self.find_neighbours()
        if verdict is not None and verdict.kind == GO:
            waiter.note_all_present()
        return self.settle(waiter, verdict)

    def _decide(self, waiter: Waiter, entries: dict[int, Any]) -> Verdict:
        ranks = self.members.ranks
        if damaged := [rank for index, rank in enumerate(ranks) if index not in entries]:
            text = f"{waiter.title}: the greeting of {name_ranks(damaged)} changed in the store"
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
        packed = [_pack_hosts(list(hosts)), zlib.compress(json.dumps([*table.items()]).encode())]
        # The message names the segments after the first round. After the second it is the token.
        return Verdict(GO, packed, store_host, uuid.uuid4().hex)

    def _attach(self, nonce: str, seats: list[int]) -> host.Segment | None:
        if len(seats) == 1:
            return None
        board_bytes = (128 << 10) + 256 * self.members.size
        try:
            name = f"/commcheck-{nonce}-{seats[0]}"
            return host.Segment(name, len(seats), seats.index(self.members.group_rank), board_bytes)
        except OSError as error:
            log.logger.info("commcheck takes the store route: no shared memory (%s)", error)
            return None

    def _find_attempt(self, store: Connection) -> str:
        members = self.members
        if not self.watcher.await_registration():
            raise StoreLost(self.client.lost)
        hint = f"{members.key}/attempt"

        def hinted() -> int:
            return int(value) if (value := store.peek(hint)).isdigit() else 0

        attempt = hinted()
        while True:
            rounds = StoreRounds(f"{members.key}/{attempt}", members.size)
            if elect(store, f"{rounds.prefix}/seat/{members.group_rank}"):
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
        entry = answered.get(int(rank)) or questions.read_registration(store, int(rank))
        if entry is None or entry.mailbox != mailbox:
            return False
        if answered:
            return not entry.answer["destroyed"]
        if (state := entry.who.state(me)) == process.DEAD:
            return not entry.who.predates(me)
        return state is not None and not entry.exit_reason  # it is only slow to answer


def release(store: Connection, members: Membership, attempt: str, last_round: int) -> None:
    """Gives up a rank's seat. The last to do so deletes the attempt, which a later run can use."""
    store.delete(f"{attempt}/seat/{members.group_rank}")
    if store.add(f"{attempt}/released", 1) != members.size:
        return
    calls = StoreRounds(attempt + HierarchicalRounds.suffix, len(members.hosts))
    if len(members.hosts) > 1:
        calls.remove(store, range(max(1, last_round - 3), last_round + 3))
    for key in ("report", "reporter", *END_KEYS):
        store.delete(f"{calls.prefix}/{key}")
    store.delete(f"{members.key}/alive")
    store.delete(f"{attempt}/released")
    # The first verdict goes last: while it stands, newcomers take the attempt for stale.
    StoreRounds(attempt, members.size).remove(store, (2, 1))


def _pack_hosts(hosts: list[list[int]]) -> bytes:
    """Every rank reads this, so the usual layouts must take a few bytes at any size."""
    distances = sorted((index, index - each[0]) for each in hosts for index in each)
    return zlib.compress(json.dumps([distance for _, distance in distances]).encode())


def _unpack_hosts(verdict: Verdict) -> list[list[int]]:
    distances = json.loads(zlib.decompress(verdict.payloads[0]))
    leaders = {index: index - distance for index, distance in enumerate(distances)}
    return list(ranks_by_value(leaders).values())
