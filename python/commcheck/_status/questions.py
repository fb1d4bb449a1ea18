"""How one rank asks the watchers of others. Each answer has a key of its own, so none is lost."""

import uuid
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from commcheck._base import Deadline, Identity, process
from commcheck._protocol import Answer, Question, seal, unseal
from commcheck._store import Connection, mailbox


class Registration(NamedTuple):
    """A watcher's entry in the store, which outlives its rank."""

    who: Identity
    mailbox: str  # new for each init_process_group
    exit_reason: str  # why nobody will answer any more
    answer: Answer  # the one left with the exit reason; else see `ask`
    job: str = ""


def register(store: Connection, rank: int, registration: Registration) -> None:
    key = f"status/{rank}"
    store.set(key, seal(registration, key))


def read_registration(store: Connection, rank: int) -> Registration | None:
    key = f"status/{rank}"
    match unseal(store.peek(key), key):
        case [list(who), str(box), str(reason), dict(answer), str(job)]:
            if len(who) == len(Identity._fields):
                return Registration(Identity(*who), box, reason, cast(Answer, answer), job)
    return None


def reply(store: Connection, rank: int, question: Question, answer: Answer) -> str:
    """Returns the answer's key, which stays behind if the asker has given up."""
    key = _answer_key(question["id"], rank)
    store.set(key, seal(answer, key))
    return key


def ask(
    store: Connection,
    me: Identity,
    ranks: Iterable[int],
    question: Question,
    deadline: Deadline,
    note: Callable[[int, Registration, bool], None] = lambda *_: None,
) -> dict[int, Registration]:
    """Returns the registrations of the ranks that have answered in time, with their answers.

    `note` gets each registration as it is read, with whether it holds an answer, so that what was
    learnt counts even if the store then stops.
    """
    # A pause of a moment must not cost a rank the store.
    hopeless = (process.DEAD,) if "leaving" in question else (process.DEAD, process.STOPPED)
    question = {**question, "id": uuid.uuid4().hex}
    sent: dict[int, Registration] = {}
    answered: dict[int, Registration] = {}

    def is_pending(rank: int) -> bool:
        key = _answer_key(question["id"], rank)
        if rank in sent and isinstance(answer := unseal(store.peek(key), key), dict):
            answered[rank] = sent[rank]._replace(answer=cast(Answer, answer))
            note(rank, answered[rank], True)
            store.delete(key)
            return False
        if (found := read_registration(store, rank)) is None:
            return False
        note(rank, found, False)
        if found.exit_reason or found.who.state(me) in hopeless:
            return False
        if rank in sent and sent[rank].mailbox != found.mailbox and "leaving" in question:
            return False  # it has a new default group, which must keep its watcher
        if rank not in sent or sent[rank].mailbox != found.mailbox:
            sent[rank] = found
            mailbox.send(store, found.mailbox, question)
        return True

    pending = list(ranks)
    for _ in deadline.attempts(0.001, 0.02):
        if not (pending := [rank for rank in pending if not deadline.expired and is_pending(rank)]):
            break
    return answered


def _answer_key(question_id: str, rank: int) -> str:
    return f"answer/{question_id}/{rank}"
