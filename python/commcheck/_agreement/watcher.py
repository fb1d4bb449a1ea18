"""Each rank's watcher answers "where are you?" through the store, whatever the rank is doing.

It sleeps on a mailbox key, so an idle job sends no requests. An answer is a new version of the
rank's status key, which also outlives the rank and holds its farewell.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, Protocol

from commcheck import _clock, _hooks
from commcheck._agreement import process
from commcheck._agreement.process import Identity
from commcheck._agreement.record import seal, unseal
from commcheck._agreement.store import GRACE, Connection, Link, StoreLost
from commcheck._native import host

_LAST_WORD = 0.2  # seconds to tell the store's host that this rank has let go


class Status(NamedTuple):
    who: Identity
    mailbox: str  # new for each init_process_group
    serial: int
    farewell: str  # why nobody will answer any more
    answer: dict[str, Any]  # to the last question


class Subject(Protocol):
    """The rank that a watcher answers for."""

    def whereabouts(self, group: str, closed: str) -> dict[str, Any]: ...
    def needs_store(self, leaver: int) -> bool: ...
    def keep_reports(self, store: Connection) -> None: ...


class Watcher:
    def __init__(
        self, link: Link, rank: int, world_size: int, who: Identity, subject: Subject
    ) -> None:
        self.link = link
        self.rank = rank
        self.who = who
        self.mailbox = f"mailbox/{uuid.uuid4().hex}"
        self.registered = threading.Event()
        self.store_host: int | None = None  # known once it has said that it is leaving
        self._world_size = world_size
        self._subject = subject
        self._serial = 0
        self._stopping = threading.Event()
        self._neighbours: dict[int, Identity] = {}
        self._job = link.start(self._serve)

    def ask(
        self,
        store: Connection,
        ranks: Iterable[int],
        question: dict[str, Any],
        until: float,
        note: Callable[[int, Status, bool], None] = lambda *_: None,
    ) -> set[int]:
        """Asks the watchers of `ranks`, and returns the ranks that answered by `until`.

        `note` gets each status as it is read, with whether it is an answer, so that what was
        learnt counts even if the store then stops.
        """
        # A pause of a moment must not cost a rank the store.
        hopeless = (process.DEAD,) if "leaving" in question else (process.DEAD, process.STOPPED)
        pending: dict[int, Status] = {}
        delivered: set[int] = set()
        answered: set[int] = set()

        def follow(rank: int) -> None:
            status = read_status(store, rank)
            earlier = pending.pop(rank, None)
            if status is None:
                return
            if earlier and earlier.mailbox != status.mailbox:
                delivered.discard(rank)
            if rank in delivered and status.answer.get("to") == question_id:
                answered.add(rank)
            note(rank, status, rank in answered)
            silent = status.farewell or status.who.state(self.who) in hopeless
            if rank in answered or silent:
                return
            pending[rank] = status
            # Asked again if the mailbox was full, or another's answer has replaced ours.
            if rank not in delivered or (earlier and earlier.serial != status.serial):
                letter = seal({**question, "id": question_id}, status.mailbox)
                if store.propose(status.mailbox, letter) == letter:
                    delivered.add(rank)
                else:
                    delivered.discard(rank)

        question_id = uuid.uuid4().hex
        pause = 0.001
        while ranks:
            for rank in ranks:
                if _clock.now() > until:
                    return answered
                follow(rank)
            if ranks := list(pending):
                time.sleep(pause)
                pause = min(2 * pause, 0.02)
        return answered

    def meet_neighbours(self, store: Connection) -> None:
        """Learns which ranks run on this machine."""
        key = f"machine/{self.who.machine}"
        for line in filter(None, store.peek(key).split(b"\n")):
            match unseal(line, key):
                case [rank, fields] if not Identity(*fields).predates(self.who):
                    self._neighbours[rank] = Identity(*fields)

    def neighbour(self, rank: int) -> Identity | None:
        return self._neighbours.get(rank)

    def neighbours(self, ranks: Collection[int] | None = None) -> dict[int, str | None]:
        """The state of the process of each known rank on this machine."""
        known = self._neighbours.copy()
        return {r: who.state(self.who) for r, who in known.items() if ranks is None or r in ranks}

    def stop(self, store: Connection, farewell: str) -> None:
        self._stopping.set()
        store.set(self.mailbox, b"stop")
        self._job.wait(GRACE)
        answer = {**self._subject.whereabouts("", ""), "stack": "", **_additions({})}
        self._publish(store, answer, farewell)
        store.delete(self.mailbox)

    def hosts_store(self) -> bool:
        return self.link.port is not None and host.listens_on(self.link.port)

    def dismiss_others(self, store: Connection, farewell: str, seconds: float) -> None:
        """Before the store goes away: lets other ranks finish with it, and stop watching it."""
        others = [rank for rank in range(self._world_size) if rank != self.rank]
        question = {"leaving": [self.rank, farewell], "within": seconds}
        self.ask(store, others, question, _clock.now() + seconds)

    def let_host_go_first(self) -> None:
        """Or this rank's next init_process_group might reach the server that is about to end."""
        with contextlib.suppress(StoreLost):
            hosted = not self.hosts_store() and self.link.run(lambda store: store.has("hosted"))
            if hosted:
                self._job.wait(_LAST_WORD)
        if self.store_host is not None:
            time.sleep(0.05)

    def resume(self) -> None:
        """After its host has left, a store that the program holds on to may still be there."""
        if self.store_host is None:
            return
        reason, self.link.lost = self.link.lost, ""
        try:
            self.link.run(lambda store: store.delete(self.mailbox))
        except StoreLost:
            self.link.lost = reason
            raise StoreLost(reason) from None
        self.store_host = None
        self._job = self.link.start(self._serve)

    def _serve(self, store: Connection) -> None:
        self._publish(store, {})
        if self.hosts_store():
            store.set("hosted", b"by a rank")
        key = f"machine/{self.who.machine}"
        store.append(key, seal([self.rank, self.who], key))
        self.meet_neighbours(store)
        self.registered.set()
        while not self._stopping.is_set():
            question = unseal(store.wait(self.mailbox, 0.2, self._stopping), self.mailbox)
            if self._stopping.is_set():
                return
            if question and "leaving" in question:
                return self._let_go(store, question)
            store.delete(self.mailbox)
            if question:
                self.meet_neighbours(store)
                answer = self._subject.whereabouts(question["group"], question["closed"])
                answer |= _additions(question)
                ailing = [[r, s] for r, s in self.neighbours().items() if s != process.RUNNING]
                self._publish(store, {**answer, "to": question["id"], "neighbours": ailing})

    def _let_go(self, store: Connection, question: dict[str, Any]) -> None:
        leaver, farewell = question["leaving"]
        _additions(question)
        give_up = _clock.now() + question["within"] - _LAST_WORD
        while self._subject.needs_store(leaver) and _clock.now() < give_up:
            if self._stopping.wait(0.002):
                return
        self._subject.keep_reports(store)
        self.link.lost = f"its host, rank {leaver}, {farewell}"
        self.store_host = leaver
        self._publish(store, {"to": question["id"]})

    def _publish(self, store: Connection, answer: dict[str, Any], farewell: str = "") -> None:
        self._serial += 1
        key = f"status/{self.rank}"
        store.set(key, seal(Status(self.who, self.mailbox, self._serial, farewell, answer), key))


def _additions(question: dict[str, Any]) -> dict[str, Any]:
    return {name: value for hook in _hooks.on_question for name, value in hook(question).items()}


def read_status(store: Connection, rank: int) -> Status | None:
    key = f"status/{rank}"
    match unseal(store.peek(key), key):
        case [list(who), *rest] if (len(who), len(rest)) == (len(Identity._fields), 4):
            return Status(Identity(*who), *rest)
    return None
