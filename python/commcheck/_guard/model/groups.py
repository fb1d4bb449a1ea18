"""The sequences of one process group."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

from commcheck import _torch
from commcheck._base import name_ranks
from commcheck._guard.model import layouts
from commcheck._guard.model.journal import CallSequence, Journal, Kind
from commcheck._torch.interception import dispatch

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Their ranks are not processes.
SIMULATED_BACKENDS = {"fake", "threaded"}
# Tags may never repeat, and each has a count of its own. Later ones go unchecked.
_MOST_SEQUENCES = 4096


class Group:
    def __init__(self, group: ProcessGroup, journal: Journal) -> None:
        self.ranks = tuple(_torch.global_ranks(group))
        self.group_rank = group.rank()
        self.reference = weakref.ref(group)
        self.backends = _torch.backend_names(group)
        self.name = _torch.group_key(group)
        self._journal = journal
        self._unordered_tags: set[int] = set()
        self.open_receives: dict[int, object] = {}  # by tag: one from any source, until numbered
        is_default = group is _torch.default_group()
        self._where = (
            "" if is_default else f" of group {group.group_name[:8]}, {name_ranks(self.ranks)}"
        )
        self._by_device: dict[str, tuple[CallSequence, str]] = {}

    def sequence_for(self, device: str) -> tuple[CallSequence, str]:
        """The collectives of a device's backend, and how that backend reads memory.

        Calls on different backends need not be made in the same order.
        """
        if collectives := self._by_device.get(device):
            return collectives
        backend = self.backends.get(device) or next(iter(self.backends.values()), "")
        name = f"{self.name}/{backend}"
        sequence = self._journal.sequence(name, Kind.COLLECTIVES, self.ranks, self._where)
        if sequence.group is not self.reference:  # a destroyed group may have had the same name
            sequence.group, sequence.backend, sequence.fault = self.reference, backend, None
            sequence.has_raised = False
        reader = backend
        if backend == "gloo" and device != "cpu":
            reader = "gloo, through a copy"
        elif backend == "gloo":
            reader = layouts.GLOO if dispatch.GLOO_GATHERS_ANY_LAYOUT else layouts.OLD_GLOO
        return self._by_device.setdefault(device, (sequence, reader))

    def messages(
        self, collectives: CallSequence, sender: int, receiver: int, tag: int
    ) -> CallSequence | None:
        """None if the pairing of these messages cannot be known. The ends are group ranks."""
        if collectives.backend != "gloo":
            tag = 0  # NCCL ignores it
        if sender == receiver or (receiver == self.group_rank and tag in self._unordered_tags):
            return None
        name = f"{collectives.name}/{sender}>{receiver}/{tag}"
        sequences = self._journal.sequences
        if name not in sequences and len(sequences) >= _MOST_SEQUENCES:
            return None
        ends = (self.ranks[receiver], self.ranks[sender])
        where = f" from rank {ends[1]} to rank {ends[0]}" + (f", tag {tag}" if tag else "")
        sequence = sequences.get(name) or self._journal.sequence(name, Kind.MESSAGES, ends, where)
        sequence.collectives = collectives
        return sequence

    def lose_order(self, tag: int) -> None:
        """After a receive from any source has overlapped another, nobody knows which got what."""
        if len(self._unordered_tags) < 2 * _MOST_SEQUENCES:
            self._unordered_tags.add(tag)
