"""This rank's recent calls, numbered in the sequences in which ranks must agree."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from commcheck import _torch
from commcheck._guard.model.descriptions import Description, fingerprint
from commcheck._guard.model.sites import Site
from commcheck._native import guard as native
from commcheck._native.guard import Entry, State

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from commcheck._guard.model.fault import GroupFault

_HISTORY = 8192
_SHOWN = 3
_COMPARED = 8
_KEPT_AT_EXIT = 32
_MOST_LABELS = 1024


class Kind(enum.Enum):
    COLLECTIVES = enum.auto()
    MESSAGES = enum.auto()  # of one sender to one receiver, under one tag
    NEW_GROUPS = enum.auto()
    RIVALS = enum.auto()  # the new groups again, compared across the job: see RankGuard
    DIGESTS = enum.auto()  # of the calls of another sequence, under their numbers


_CROSSABLE = (Kind.COLLECTIVES, Kind.NEW_GROUPS)


class CallSequence(native.Numbering):
    """A sequence of calls. It outlives its group for a while: see `Retirement`."""

    def __init__(self, name: str, kind: Kind, ranks: Sequence[int], where: str = "") -> None:
        super().__init__(base_of(name))
        self.name = name
        self.kind = kind
        self.ranks = ranks
        self.where = where  # for titles
        self.fault: GroupFault | None = None
        self.has_raised = False  # whether the program has got that fault
        self.calls = self  # the sequence that digests or rivals are of
        self.digests: CallSequence | None = None
        self.turn = threading.RLock()  # from a message's numbering to its launch
        self.hurried: set[object] = set()  # calls that want the turn, and must not wait for a peer
        self.collectives = self  # the collectives of the same group and backend, which has the rest
        self.backend = ""
        self.group: Callable[[], ProcessGroup | None] = lambda: None
        self.unchecked = ""  # why the guard has stood down
        self.loose_peers: set[int] = set()  # they may not record a message, so none is held
        self.withdrawn = 0, 0  # the number and required hash of the last call that was refused
        self.bypassed = 0  # calls made on the backend object, which the guard cannot compare
        self.labels: set[int] = set()  # that its calls have had; see label_key

    def timeout(self) -> float | None:
        """The backend's, in seconds; None if it may have none."""
        group = self.collectives.group()
        known = group is not None and self.collectives.backend in ("gloo", "nccl")
        return _torch.timeout_of(group, self.collectives.backend) if group and known else None

    def subject(self, description: Description, site: Site) -> native.CallKind:
        hashes = description.required_hash, description.optional_hash, description.balance
        label = site.label if self.kind in _CROSSABLE else 0
        if description.sums:  # see csrc/host/guard_ledger.h
            label = description.sums.residual
        if site.carries and self.kind in (*_CROSSABLE, Kind.MESSAGES):
            label = site.carries.word(label >> 32)
            if len(self.labels) < _MOST_LABELS:
                self.labels.add(label_key(description.required_hash, site.carries.hash))
        parts = self.name, description.fields["call"], self.where, site.text
        logged = "\0".join(parts).encode(errors="replace") if self.calls is self else b""
        return native.CallKind(self, self.ranks, description, site, *hashes, label, logged)


def base_of(name: str) -> int:
    """A call's key is this and its number."""
    return fingerprint(name) >> 1


def label_key(required_hash: int, label_hash: int) -> int:
    """Only calls with equal arguments can be taken for each other."""
    return (required_hash ^ label_hash) % 2**32


def title(entry: Entry) -> str:
    return f"{entry.description.fields['call']} (call {entry.number}{entry.sequence.where})"


def is_withdrawn(entry: Entry) -> bool:
    """Whether the backend has refused it, and no later call has taken its number yet."""
    return bool(entry.error) and not entry.launched and entry.number > entry.sequence.count


def is_given_up(entry: Entry) -> bool:
    """Whether the program has had an error for it, although the backend may still be at it."""
    return entry.sequence.calls.has_raised or bool(entry.fault and entry.fault.usable)


def _locate(entry: Entry) -> str:
    return f"{title(entry)} at {entry.site.text}"


def record(entry: Entry, in_full: bool = False) -> dict[str, Any]:
    fields, _, _, _, sent, received, flaw, sums = entry.description
    number, refused = entry.sequence.withdrawn
    return {
        "sequence": entry.sequence.name,
        "number": entry.number,
        "fields": {name: value for name, value in fields.items() if value is not None},
        "hashes": entry.hashes,
        "site": entry.site.text,
        "place": entry.site.place,
        "label": entry.site.carries and entry.site.carries.pack(in_full),
        "sent": None if sent is None else list(sent.items()),
        "received": None if received is None else list(received.items()),
        "flaw": flaw,
        "sums": sums and sums.pack(),
        "replaces": refused if number == entry.number else None,
        "held": entry.held,
        "launched": entry.launched,
        "error": entry.error,
    }


class Journal(native.EntryRing):
    def __init__(self) -> None:
        super().__init__(_HISTORY)
        self.sequences: dict[str, CallSequence] = {}

    def sequence(
        self, name: str, kind: Kind, ranks: Sequence[int], where: str = ""
    ) -> CallSequence:
        return self.sequences.get(name) or self.sequences.setdefault(
            name, CallSequence(name, kind, ranks, where)
        )

    def digests_of(self, calls: CallSequence) -> CallSequence:
        if calls.digests is None:
            sequence = self.sequence(
                f"{calls.name}/digests", Kind.DIGESTS, calls.ranks, calls.where
            )
            sequence.calls, sequence.collectives, calls.digests = calls, calls.collectives, sequence
        return calls.digests

    def withdraw(self, entry: Entry) -> None:
        """Frees the number of a call that has sent nothing, for the next one."""
        entry.state, entry.settled = State.DONE, True
        if entry.sequence.count == entry.number:
            entry.sequence.count -= 1
            entry.sequence.withdrawn = entry.number, entry.description.required_hash

    def account(self, name: str | None = None, number: int = 0) -> dict[str, Any]:
        """What a peer needs to judge a call; with no `name`, any call once this rank is gone."""
        sequence = None if name is None else self.sequences.get(name)
        if name is None:
            entries = self.latest(_KEPT_AT_EXIT)
        else:
            entries = self.up_to(sequence, number, _COMPARED) if sequence else []
        calls = [
            each for each in self.latest(_KEPT_AT_EXIT) if each.sequence.calls is each.sequence
        ]
        # A rank that has gone cannot be asked for the names in its last calls' labels.
        asked = entries[-_COMPARED:] if name is None else [e for e in entries if e.number == number]
        in_full = {each.key for each in asked}
        finished = [each for each in calls if each.state in (State.DONE, State.UNSEEN)]
        finished = [each for each in finished if not each.error]
        return {
            "records": [record(entry, entry.key in in_full) for entry in entries],
            "labels": list(sequence.labels) if sequence else [],
            "recent": [_locate(entry) for entry in calls[-_SHOWN:]],
            "finished": _locate(finished[-1]) if finished else "",
        }
