"""Messages through the store, from any number of senders to one reader.

A sender appends a line and then sets the key on which the reader sleeps. One that dies in between
holds up nobody: its line is read with the next.
"""

import threading
from collections.abc import Mapping
from typing import Any

from commcheck._protocol import seal, unseal
from commcheck._store.client import Connection

_EMPTY = b"\n"
_MOST_COMPARED = 4 << 20  # a request of 8 MiB breaks the store's client


def send(store: Connection, mailbox: str, message: Mapping[str, object]) -> None:
    store.append(mailbox, seal(message, mailbox))
    wake(store, mailbox)


def wake(store: Connection, mailbox: str) -> None:
    store.set(f"{mailbox}/ready", b"1")


def receive(
    store: Connection, mailbox: str, longest_pause: float, nudge: threading.Event | None = None
) -> list[dict[str, Any]]:
    """Waits to be woken, and takes the intact messages. The last two are `Connection.wait`'s."""
    store.wait(f"{mailbox}/ready", longest_pause, nudge)
    store.delete(f"{mailbox}/ready")
    lines = store.peek(mailbox)
    while lines.strip():
        if len(lines) > _MOST_COMPARED:
            store.set(mailbox, _EMPTY)
            break
        if (longer := store.propose(mailbox, _EMPTY, lines)) in (_EMPTY, lines):
            break
        lines = longer
    messages = (unseal(line, mailbox) for line in lines.split(b"\n") if line)
    return [each for each in messages if isinstance(each, dict)]


def remove(store: Connection, mailbox: str) -> None:
    store.delete(mailbox)
    store.delete(f"{mailbox}/ready")
