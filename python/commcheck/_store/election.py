"""Lets one rank act for all."""

import uuid
from typing import Any

from commcheck._protocol import seal, unseal
from commcheck._store.client import Connection


def publish_once(store: Connection, key: str, content: object) -> Any:
    """The content that the first rank has offered, or None if that is damaged."""
    return unseal(store.propose(key, seal(content, key)), key)


def elect(store: Connection, key: str) -> bool:
    """True for one of the callers, whichever rank it is on."""
    ballot = seal(uuid.uuid4().hex, key)
    return store.propose(key, ballot, wakes=False) == ballot


def take_turn(store: Connection, key: str, seen: int) -> tuple[bool, int]:
    """Whether no other rank has taken a turn since turn `seen`, and the latest turn."""
    if (turn := store.add(key, 0)) != seen:
        return False, turn
    turn = store.add(key, 1)
    return turn == seen + 1, turn
