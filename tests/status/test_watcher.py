"""Questions and their mailboxes, between watchers on a real store."""

import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

from commcheck._base import process
from commcheck._base.deadline import Deadline
from commcheck._status import questions
from commcheck._status.watcher import Watcher
from commcheck._store import mailbox
from commcheck._store.client import StoreClient
from commcheck.testing._store import serve_on


class Echo:
    def describe(self, question):
        return {"echo": question["number"]} if question else {}


@pytest.fixture
def watcher():
    watcher = Watcher(StoreClient(serve_on()), 0, 2, process.identify(0.0), Echo())
    assert watcher.registered.wait(30)
    yield watcher
    watcher.stop("exited", 1.0, ())


def echo(watcher, number):
    with watcher.client.connect() as store:
        answers = questions.ask(store, watcher.who, [0], {"number": number}, Deadline(30))
    return answers[0].answer["echo"]


def test_a_malformed_question_does_not_end_the_watcher(watcher):
    malformed = [
        {},
        {"id": "a"},
        {"id": ["b"], "number": 1},
        {"id": "c", "leaving": 3},
        {"id": "d", "leaving": [1, "exited"]},
        {"id": "e", "leaving": ["one", "exited"], "within": 1, "number": 1},
        ["no mapping"],
    ]
    with watcher.client.connect() as store:
        store.append(watcher.mailbox, b"no seal")
        for number, question in enumerate(malformed):
            mailbox.send(store, watcher.mailbox, question)
            assert echo(watcher, number) == number
    assert echo(watcher, -1) == -1 and not watcher.client.lost


def test_concurrent_questions_all_get_their_own_answers(watcher):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda number: echo(watcher, number), range(200))) == list(range(200))


def test_a_sender_that_is_killed_halfway_holds_up_nobody(watcher):
    def send_and_die():
        mailbox.wake = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with StoreClient(dist.TCPStore("127.0.0.1", watcher.client.port)).connect() as store:
            mailbox.send(store, watcher.mailbox, {"id": "orphan", "number": 0})

    sender = multiprocessing.get_context("fork").Process(target=send_and_die, daemon=True)
    sender.start()
    sender.join(30)
    assert sender.exitcode == -signal.SIGKILL
    assert echo(watcher, 1) == 1


def test_an_error_in_a_request_is_not_taken_for_a_lost_store(watcher):
    with pytest.raises(RuntimeError, match="unrelated"):
        watcher.client.run(mock.Mock(side_effect=RuntimeError("unrelated")), 30)
    assert not watcher.client.lost and echo(watcher, 1) == 1
