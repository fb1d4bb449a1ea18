"""Carries the hashes of calls between ranks: in shared memory, on links, or through the store.

Hashes are hints. A call whose hashes agree needs no investigation, and one that differs gets one.
"""

from __future__ import annotations

import collections
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from commcheck._base import CommCheckError, Deadline, Future, log, timings
from commcheck._guard.compare import tally
from commcheck._guard.compare.bootstrap import GuardPeers, Interrupted, find_guards
from commcheck._guard.compare.relay import Relay
from commcheck._guard.model.journal import CallSequence, Kind
from commcheck._guard.model.modes import modes
from commcheck._native import guard as native
from commcheck._native.guard import Entry
from commcheck._store import Connection, StoreLost, mailbox

if TYPE_CHECKING:
    from commcheck._status import Watcher

_MOST_QUEUED = 8192
_MOST_LEDGERS = 8192  # one for each set of ranks; any can be opened again
_MESSAGES_A_SECOND = 500  # from all ranks together


class HashExchange:
    def __init__(self, watcher: Watcher, size: int, suspect: Callable[[int, str], None]) -> None:
        """`suspect` gets the key of a call that needs an investigation, and why."""
        self.run = ""  # until the ranks have met
        self.met = threading.Event()  # also set if they never will
        self.interval = max(0.1, size / _MESSAGES_A_SECOND)
        self.tally = tally.HashTally()
        self._watcher = watcher
        self._size = size
        self._suspect = suspect
        self._known: GuardPeers | None = None
        self._ledgers: dict[tuple[int, ...], tuple[native.Ledger, int]] = {}
        self._own: native.Ledger | None = None
        self._of_host: native.Ledger | None = None
        self._early: collections.deque[Entry] = collections.deque(maxlen=_MOST_QUEUED)
        self._outbox: collections.deque[Entry] = collections.deque(maxlen=_MOST_QUEUED)
        self._awaited: dict[int, native.Ledger] = {}  # by key
        self._lock = threading.Lock()
        self._due = threading.Event()
        self._stop = threading.Event()
        self._listener: Future[None] | None = None  # on the store
        self._relay: Relay | None = None
        self._relaying: Future[None] | None = None
        self._sender = Future(self._work)

    def post(self, entry: Entry) -> bool:
        """Returns whether a rank on this host has posted something else. It never waits."""
        ledger = entry.sequence.ledger or self._ledger_of(entry)
        if ledger is None:
            with self._lock:
                if self._known is None:
                    self._early.append(entry)
                    return False
            return self.post(entry)
        return self.react(entry, ledger.post(entry.hashes))

    def react(self, entry: Entry, findings: int) -> bool:
        if findings & native.HOST_COMPLETE and self._watcher.rank in entry.ranks:
            self._outbox.append(entry)
            if modes.strict:
                self._due.set()
        if findings & native.CROSSED:
            self._suspect(entry.key, tally.CROSSED)
        return bool(findings & native.DIFFERS)

    def agreed(self, entry: Entry, seconds: float = 0.0) -> bool:
        ledger = entry.sequence.ledger or self._ledger_of(entry)
        key, required_hash = entry.hashes[:2]
        if ledger is None:
            if seconds and self.met.wait(seconds) and self._known is None:
                time.sleep(seconds)
            return False
        return ledger.agreed(key, required_hash) or (
            seconds > 0 and ledger.wait_agreed(key, required_hash, seconds)
        )

    def posted(self, key: int) -> dict[int, bool]:
        """For each rank on this host, whether its hashes of a call are in the ledger."""
        if (known := self._known) is None or known.rounds is None:
            return {}
        if self._of_host is None:
            self._of_host = native.Ledger(known.rounds, list(known.neighbours.values()), False)
        return dict(zip(known.neighbours, self._of_host.posted(key), strict=True))

    def spans_hosts(self) -> bool:
        return bool(self._listener or self._relaying) and not self._stop.is_set()

    def can_agree(self, entry: Entry) -> bool:
        """Once closed, it hears nothing from other hosts."""
        if self._known is None or not self._stop.is_set():
            return True
        return self._known.neighbours.keys() >= {*entry.ranks}

    def flush(self) -> None:
        self._due.set()

    def close(self) -> None:
        """Ends all use of the store. The ranks of this host can still compare their calls."""
        if self._stop.is_set():
            return
        self._stop.set()
        self._due.set()
        self._sender.wait(1.0)
        if self._relay is not None and self._relaying is not None:
            self._relay.close()
            self._relaying.wait(timings.let_go)  # for what is on its way to other ranks
            self._relay.close(socket.SHUT_RDWR)
        with contextlib.suppress(StoreLost):
            if self._listener is not None:
                self._watcher.client.run(lambda store: self._send(store, self._watcher.rank, {}))
                self._listener.wait(1.0)
            if self._listener or self._relaying:
                self._watcher.client.run(self._release_keys)

    def release_memory(self, sequences: Iterable[CallSequence]) -> None:
        """After `close`. The segment must not wait for the collector, which may never come."""
        if known := self._known:
            self._known = known._replace(rounds=None, neighbours={})
        self._ledgers.clear()
        self._awaited.clear()
        self._of_host = None
        for sequence in sequences:
            sequence.ledger = None

    def _release_keys(self, store: Connection) -> None:
        """Messages may reach a rank that has closed, so the last one empties all mailboxes."""
        key = f"guard/{self.run}/closed"
        if store.add(key, 1) == self._size:
            for rank in range(self._size):
                mailbox.remove(store, f"guard/{self.run}/{rank}")
            store.delete(key)

    def _ledger_of(self, entry: Entry) -> native.Ledger | None:
        if self._known is None:
            return None
        ledger, _ = self._open(self._known, entry)
        if entry.sequence.kind is not Kind.NEW_GROUPS:  # there each call has members of its own
            entry.sequence.ledger = ledger
        return ledger

    def _open(self, known: GuardPeers, entry: Entry) -> tuple[native.Ledger, int]:
        """Also returns the number of its ranks."""
        if opened := self._ledgers.get(tuple(entry.ranks)):
            return opened
        if len(self._ledgers) >= _MOST_LEDGERS:
            self._ledgers.clear()
        ranks = entry.ranks if self._watcher.rank in entry.ranks else [self._watcher.rank]
        members = sorted(known.neighbours[rank] for rank in ranks if rank in known.neighbours)
        if known.rounds is None:
            ledger = self._own = self._own or native.Ledger.alone()
        else:
            ledger = native.Ledger(known.rounds, members, len(members) == len(ranks))
        return self._ledgers.setdefault(tuple(entry.ranks), (ledger, len(members)))

    def _work(self) -> None:
        try:
            known = find_guards(self._watcher, self._stop)
            self.run = known.run
            if (relay := known.relay) is not None:
                self._relay = relay
                self._relaying = Future(lambda: self._listen_on_links(relay))
            elif len(known.neighbours) < self._size:
                self._listener = self._watcher.client.start(self._listen, dedicated=True)
            with self._lock:
                self._known = known
            while self._early:
                entry = self._early.popleft()
                if self.post(entry):
                    self._suspect(entry.key, tally.DIFFERS)
        except (CommCheckError, Interrupted) as error:
            log.logger.debug("commcheck: the guards have not met: %s", error)
        finally:
            self.met.set()
        if self._listener or self._relaying:
            with (
                contextlib.suppress(StoreLost),
                self._watcher.client.connect(dedicated=False) as store,
            ):
                while not self._stop.is_set() and not self._watcher.client.lost:
                    self._due.wait(self.interval)
                    self._due.clear()
                    self._dispatch(store, known)
                    if self._relay is not None:
                        self._relay.flush()

    def _dispatch(self, store: Connection, known: GuardPeers) -> None:
        """Sends this host's complete calls to the first ranks of their groups."""
        messages: dict[int, list[tally.Share]] = {}
        for _ in range(len(self._outbox)):
            entry = self._outbox.popleft()
            ledger, present = self._open(known, entry)
            if hashes := ledger.sum(entry.key):
                self._awaited[hashes[0]] = ledger
                # Ranks that disagree on a new group's members must still be compared.
                root = 0 if entry.sequence.kind is Kind.NEW_GROUPS else entry.ranks[0]
                messages.setdefault(root, []).append(tally.Share(hashes, present, len(entry.ranks)))
        if len(self._awaited) > 2 * _MOST_QUEUED:
            self._awaited = dict(list(self._awaited.items())[-_MOST_QUEUED:])
        for root, shares in messages.items():
            self._deliver(store, root, {"from": self._watcher.rank, "shares": shares})

    def _deliver(self, store: Connection, rank: int, message: dict[str, Any]) -> None:
        if rank == self._watcher.rank:
            self._read(store, rank, message)
        elif self._relay is None or not self._relay.send(rank, message):
            self._send(store, rank, message)

    def _send(self, store: Connection, rank: int, message: dict[str, Any]) -> None:
        mailbox.send(store, f"guard/{self.run}/{rank}", message)

    def _listen_on_links(self, relay: Relay) -> None:
        client = self._watcher.client

        def turn_to_store() -> None:
            if self._listener is None and not self._stop.is_set():
                self._listener = client.start(self._listen_after_links)

        for rank, message in relay.messages(turn_to_store):
            with contextlib.suppress(StoreLost), client.connect(dedicated=False) as store:
                self._deliver(store, rank, message)

    def _listen_after_links(self, store: Connection) -> None:
        """Links also close when the job ends, which is no time for a new connection."""
        ready = f"guard/{self.run}/{self._watcher.rank}/ready"
        for _ in Deadline(timings.answer).attempts(0.005, 0.05):
            if self._stop.is_set() or self._watcher.client.lost:
                return
            if store.has(ready) and not self._read_mailbox(store):
                return
        with self._watcher.client.connect() as dedicated:
            self._listen(dedicated)

    def _listen(self, store: Connection) -> None:
        while self._read_mailbox(store):
            pass

    def _read_mailbox(self, store: Connection) -> bool:
        """Returns whether there may be more."""
        rank = self._watcher.rank
        own = f"guard/{self.run}/{rank}"
        for message in mailbox.receive(store, own, 0.002 if modes.strict else 0.05):
            if not message:
                mailbox.remove(store, own)
                return False
            self._read(store, rank, message)
        return True

    def _read(self, store: Connection, rank: int, message: dict[str, Any]) -> None:
        if "shares" in message:
            with self._lock:
                replies = self.tally.add(message["from"], message["shares"])
            for sender, outcomes in replies.items():
                self._deliver(store, sender, {"outcomes": outcomes})
            return
        for outcome, key, required_hash in message["outcomes"]:
            if outcome != tally.AGREED:
                self._suspect(key, outcome)
            elif ledger := self._awaited.pop(key, None):
                ledger.agree(key, required_hash)
