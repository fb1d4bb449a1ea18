"""Each rank's watcher answers "where are you?" through the store, whatever the rank is doing.

It sleeps on its mailbox, so an idle job sends no requests.
"""

import collections
import contextlib
import operator
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from typing import Protocol, cast

from commcheck._base import Deadline, Identity, clock, hooks, log, process, timings
from commcheck._native import host
from commcheck._protocol import Answer, Question, is_well_formed, seal, unseal
from commcheck._status import questions
from commcheck._status.job_id import join_job, new_job
from commcheck._status.questions import Registration
from commcheck._store import Connection, StoreClient, StoreLost, mailbox


class Watched(Protocol):
    """The rank that a watcher answers for. The last three serve a store that is about to end."""

    def describe(self, question: Question) -> Answer: ...
    def prepare_failover(self, store: Connection, leaver: int, notice: str) -> None: ...
    def needs_store(self, leaver: int, waited: float) -> bool: ...
    def keep_reports(self, store: Connection) -> None: ...


class Watcher:
    def __init__(
        self, client: StoreClient, rank: int, world_size: int, who: Identity, watched: Watched
    ) -> None:
        self.client = client
        self.rank = rank
        self.who = who
        self.mailbox = f"mailbox/{uuid.uuid4().hex}"
        self.registered = threading.Event()
        self.store_host: int | None = None  # known once it has said that it is leaving
        self.host_exit_reason = ""
        self.world_size = world_size
        self.watched = watched
        self.job = new_job(client, world_size)  # the ranks' common one, once `registered`
        self.complete: Callable[[Question, Answer], None] = lambda *_: None  # by the recorder
        self._answers: collections.deque[tuple[float, str]] = collections.deque()  # times and keys
        self._stopping = threading.Event()
        self._neighbours: dict[int, Identity] = {}
        self.knows_neighbours = False  # all of them
        self._resuming = threading.Lock()
        self._serving = client.start(self._serve, dedicated=True)
        if not self._serving.has_thread:
            with contextlib.suppress(StoreLost):
                client.run(self._register)

    def await_registration(self) -> bool:
        """False if the store is lost first."""
        while not self.registered.wait(timings.call_interval):
            if self.client.lost:
                return False
        return True

    def find_neighbours(self, store: Connection, all_registered: bool = False) -> None:
        """Learns which ranks run on this machine."""
        key = f"machine/{self.who.machine}"
        for line in filter(None, store.peek(key).split(b"\n")):
            match unseal(line, key):
                case [int(rank), list(fields)] if len(fields) == len(Identity._fields):
                    if not (who := Identity(*fields)).predates(self.who):
                        self._neighbours[rank] = who
        self.knows_neighbours |= all_registered

    def neighbour(self, rank: int) -> Identity | None:
        return self._neighbours.get(rank)

    def neighbours(self, ranks: Collection[int] | None = None) -> dict[int, str | None]:
        """The state of the process of each known rank on this machine."""
        known = self._neighbours.copy()
        return {r: who.state(self.who) for r, who in known.items() if ranks is None or r in ranks}

    def stop(self, exit_reason: str, linger: float, ranks: Iterable[int]) -> None:
        """Stops. A host of the store first gives `ranks` up to `linger` seconds to let go of it."""
        lingers = self.hosts_store()

        def deregister(store: Connection) -> None:
            self._stopping.set()
            mailbox.wake(store, self.mailbox)
            self._serving.wait(timings.store_request)
            self.register_exit(store, exit_reason, with_stack=False)
            mailbox.remove(store, self.mailbox)
            self._delete_answers(store, 0.0)
            if lingers:
                others = [rank for rank in ranks if rank != self.rank]
                question = Question(leaving=(self.rank, exit_reason), within=linger)
                questions.ask(store, self.who, others, question, Deadline(linger))

        with contextlib.suppress(StoreLost):
            self.client.run(
                deregister, linger + timings.call_interval if lingers else timings.store_request
            )
        self.client.close()

    def register_exit(self, store: Connection, exit_reason: str, with_stack: bool = True) -> None:
        """Leaves this rank's last answer in the store, for those that ask later."""
        answer = self.describe({})
        if not with_stack:
            answer["stack"] = ""
        questions.register(
            store, self.rank, Registration(self.who, self.mailbox, exit_reason, answer, self.job.id)
        )

    def hosts_store(self) -> bool:
        return self.client.port is not None and host.listens_on(self.client.port)

    def let_host_go_first(self) -> None:
        """Or this rank's next init_process_group might reach the server that is about to end."""
        with contextlib.suppress(StoreLost):
            hosted = not self.hosts_store() and self.client.run(lambda store: store.has("hosted"))
            if hosted:
                self._serving.wait(timings.let_go)
        if self.store_host is not None:
            time.sleep(timings.store_host_end)

    def resume(self) -> None:
        """After its host has left, a store that the program holds on to may still be there."""
        if self.store_host is None and self._serving.has_thread:
            return
        with self._resuming:
            if self.store_host is not None:
                if not self.client.is_alive(timings.store_request):
                    raise StoreLost(self.client.lost)
                self.client.lost, self.store_host = "", None
            elif self._serving.has_thread:
                return
            self._serving = self.client.start(self._serve, dedicated=True)

    def _register(self, store: Connection) -> None:
        if not self.registered.is_set():
            last = questions.read_registration(store, self.rank)
            self.job = join_job(store, self.job, self.who, last.job if last else "")
        registration = Registration(self.who, self.mailbox, "", {}, self.job.id)
        questions.register(store, self.rank, registration)
        if self.hosts_store():
            store.set("hosted", b"by a rank")
        key = f"machine/{self.who.machine}"
        store.append(key, seal([self.rank, self.who], key))
        self.find_neighbours(store)
        self.registered.set()

    def _serve(self, store: Connection) -> None:
        self._register(store)
        while not self._stopping.is_set():
            asked = cast(
                list[Question],
                mailbox.receive(store, self.mailbox, timings.mailbox_interval, self._stopping),
            )
            if self._stopping.is_set():
                return
            self._delete_answers(store, timings.answer_life)
            self.find_neighbours(store)
            asked = [each for each in asked if is_well_formed(each)]
            for question in sorted(asked, key=lambda each: "leaving" in each):
                try:
                    if "leaving" in question:
                        return self._let_go(store, question)
                    self._answer(store, question)
                except StoreLost:
                    raise
                except Exception:
                    log.logger.debug("commcheck: a question goes unanswered", exc_info=True)

    def _answer(self, store: Connection, question: Question) -> None:
        answer = self.describe(question)
        answer["neighbours"] = [
            (r, s) for r, s in self.neighbours().items() if s != process.RUNNING
        ]
        self._answers.append((clock.now(), questions.reply(store, self.rank, question, answer)))

    def describe(self, question: Question) -> Answer:
        answer = self.watched.describe(question)
        for hook in hooks.on_question:
            hook(question, answer)
        self.complete(question, answer)
        return answer

    def _delete_answers(self, store: Connection, age: float) -> None:
        while self._answers and self._answers[0][0] <= clock.now() - age:
            store.delete(self._answers.popleft()[1])

    def _let_go(self, store: Connection, question: Question) -> None:
        leaver, exit_reason = question["leaving"]
        leaver, deadline = operator.index(leaver), Deadline(question["within"] - timings.let_go)
        self.describe(question)
        self.watched.prepare_failover(store, leaver, question["id"])
        for _ in deadline.attempts(0.002):
            if not self.watched.needs_store(leaver, deadline.elapsed):
                break
            if self._stopping.is_set():
                return
        self.watched.keep_reports(store)
        with self._resuming:
            self.host_exit_reason, self.store_host = str(exit_reason), leaver
            self.client.lost = f"its host, rank {leaver}, {exit_reason}"
        questions.reply(store, self.rank, question, {})
