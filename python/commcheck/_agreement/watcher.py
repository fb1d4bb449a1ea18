"""Each rank's watcher answers "where are you?" through the store, whatever the rank is doing.

It sleeps on its mailbox, so an idle job sends no requests.
"""

import collections
import contextlib
import threading
import time
import uuid
from collections.abc import Collection
from typing import Any, Protocol

from commcheck import _clock, _hooks, _log
from commcheck._agreement import mailbox, process, questions
from commcheck._agreement.process import Identity
from commcheck._agreement.questions import Registration
from commcheck._agreement.record import seal, unseal
from commcheck._agreement.store import GRACE, Connection, Link, StoreLost
from commcheck._native import host

_LAST_WORD = 0.2  # seconds to tell the store's host that this rank has let go
_ANSWER_LIFE = 10.0  # seconds after which nobody reads an answer any more


class Subject(Protocol):
    """The rank that a watcher answers for."""

    def whereabouts(self, question: dict[str, Any]) -> dict[str, Any]: ...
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
        self.world_size = world_size
        self._subject = subject
        self._answers: collections.deque[tuple[float, str]] = collections.deque()  # times and keys
        self._stopping = threading.Event()
        self._neighbours: dict[int, Identity] = {}
        self._job = link.start(self._serve)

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
        mailbox.wake(store, self.mailbox)
        self._job.wait(GRACE)
        self.say_farewell(store, farewell, stack="")
        mailbox.remove(store, self.mailbox)
        self._delete_answers(store, 0.0)

    def say_farewell(self, store: Connection, farewell: str, **facts: object) -> None:
        """Leaves this rank's last answer in the store, for those that ask later."""
        answer = {**self._describe({}), **facts}
        questions.register(store, self.rank, Registration(self.who, self.mailbox, farewell, answer))

    def hosts_store(self) -> bool:
        return self.link.port is not None and host.listens_on(self.link.port)

    def dismiss_others(self, store: Connection, farewell: str, seconds: float) -> None:
        """Before the store goes away: lets other ranks finish with it, and stop watching it."""
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        question = {"leaving": [self.rank, farewell], "within": seconds}
        questions.ask(store, self.who, others, question, _clock.now() + seconds)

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
            self.link.run(lambda store: mailbox.remove(store, self.mailbox))
        except StoreLost:
            self.link.lost = reason
            raise StoreLost(reason) from None
        self.store_host = None
        self._job = self.link.start(self._serve)

    def _serve(self, store: Connection) -> None:
        questions.register(store, self.rank, Registration(self.who, self.mailbox, "", {}))
        if self.hosts_store():
            store.set("hosted", b"by a rank")
        key = f"machine/{self.who.machine}"
        store.append(key, seal([self.rank, self.who], key))
        self.meet_neighbours(store)
        self.registered.set()
        while not self._stopping.is_set():
            asked = mailbox.receive(store, self.mailbox, 0.2, self._stopping)
            if self._stopping.is_set():
                return
            self._delete_answers(store, _ANSWER_LIFE)
            self.meet_neighbours(store)
            for question in sorted(asked, key=lambda each: "leaving" in each):
                if "id" not in question:
                    continue
                if "leaving" in question:
                    return self._let_go(store, question)
                self._answer(store, question)

    def _answer(self, store: Connection, question: dict[str, Any]) -> None:
        try:
            answer = self._describe(question)
        except Exception:
            _log.logger.debug("commcheck: a question goes unanswered", exc_info=True)
            return
        answer["neighbours"] = [
            [r, s] for r, s in self.neighbours().items() if s != process.RUNNING
        ]
        self._answers.append((_clock.now(), questions.reply(store, self.rank, question, answer)))

    def _describe(self, question: dict[str, Any]) -> dict[str, Any]:
        answer = self._subject.whereabouts(question)
        for hook in _hooks.on_question:
            hook(question, answer)
        return answer

    def _delete_answers(self, store: Connection, age: float) -> None:
        while self._answers and self._answers[0][0] <= _clock.now() - age:
            store.delete(self._answers.popleft()[1])

    def _let_go(self, store: Connection, question: dict[str, Any]) -> None:
        leaver, farewell = question["leaving"]
        self._describe(question)
        give_up = _clock.now() + question["within"] - _LAST_WORD
        while self._subject.needs_store(leaver) and _clock.now() < give_up:
            if self._stopping.wait(0.002):
                return
        self._subject.keep_reports(store)
        self.link.lost = f"its host, rank {leaver}, {farewell}"
        self.store_host = leaver
        questions.reply(store, self.rank, question, {})
