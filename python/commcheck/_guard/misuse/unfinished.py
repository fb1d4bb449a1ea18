"""Tensors that are changed, and sends that are dropped, before an asynchronous call has ended.

A program can learn of the end in many ways, such as from a barrier or a reply. So once it has
waited for anything, only a call that is seen to be still running is reported.
"""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from commcheck._guard.misuse.overlaps import has_plain_memory
from commcheck._guard.model.journal import Journal, Kind
from commcheck._guard.model.sites import Site
from commcheck._native.guard import Entry, Followed
from commcheck._status import findings
from commcheck._torch.interception import Dispatched, plain_is_completed, version_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import Work

_MOST_CALLS = 32
# Gloo writes their results without counting that as a change.
_IN_PLACE = ("all_reduce", "broadcast", "reduce", "recv")


@dataclasses.dataclass(eq=False)
class _Launched:
    name: str
    site: Site
    tensor: Tensor | None  # if a change of it can be told
    version: int
    shape: Any
    entry: Entry  # the latest when it was launched
    followed: Followed | None  # on Gloo, where it keeps the work
    on_gpu: weakref.ref[Work] | None
    may_know_end: bool = False

    def has_changed(self) -> bool:
        """`unsqueeze_` and its like count as a change, but leave the values alone."""
        if (tensor := self.tensor) is None:
            return False
        is_alike = (tensor.shape, tensor.stride()) == self.shape
        return bool(is_alike and version_of(tensor) != self.version)


class UnfinishedCalls:
    def __init__(
        self,
        rank: int,
        journal: Journal,
        followed: dict[int, Followed],
        is_matched: Callable[[Entry], bool],
    ) -> None:
        self.calls: dict[int, _Launched] = {}  # by the id of the work
        self._rank, self._journal, self._followed = rank, journal, followed
        self._is_matched = is_matched

    @staticmethod
    def concerns(call: Dispatched, site: Site) -> bool:
        """C++ waits where the guard cannot see it."""
        has_tensor = len(call.inputs or call.outputs) == 1 and not call.call.endswith("barrier")
        return site.direct and has_tensor and not (call.synchronous or site.blocking)

    def add(self, site: Site, reduction: str | None, call: Dispatched, work: Work) -> None:
        tensor, key = (call.inputs or call.outputs)[0], id(work)
        followed, latest = self._followed.get(key), self._journal.latest(1)
        if not (latest and has_plain_memory(tensor)):
            return
        if followed is None and not (tensor.is_cuda and latest[0].sequence.backend == "nccl"):
            return
        if len(self.calls) >= _MOST_CALLS:
            self._check(next(iter(self.calls)), forget=True)
        # Views of one storage share a version, so a change is certain only of one that fills it.
        watched = not tensor.is_inference() and tensor.nbytes == tensor.untyped_storage().nbytes()
        if followed and reduction == "AVG":  # Gloo divides it
            watched = False
        elif call.call not in _IN_PLACE:
            storage = tensor.untyped_storage().data_ptr()
            plain = filter(has_plain_memory, call.outputs)
            watched &= all(each.untyped_storage().data_ptr() != storage for each in plain)
        self.calls[key] = _Launched(
            *(call.call, site, tensor if watched else None, version_of(tensor) if watched else 0),
            *((tensor.shape, tensor.stride()), followed.entry if followed else latest[0], followed),
            None if followed else weakref.ref(work, lambda _: self.calls.pop(key, None)),
        )

    def before_wait(self, work: Work | None = None) -> None:
        """Also for the other ways of learning that `work` has ended."""
        for key, call in self.calls.copy().items():
            self._check(key, forget=key == id(work) or call.on_gpu is not None)
            call.may_know_end = True

    def _check(self, key: int, forget: bool) -> None:
        if (call := self.calls.get(key)) is None:
            return
        changed = call.has_changed()  # before asking whether it still runs
        followed, is_message = call.followed, call.entry.sequence.kind is Kind.MESSAGES
        if followed is None:
            running = changed and self._runs_unordered_on_gpu(call)
        elif followed.opaque:
            running = not call.may_know_end
            forget |= call.may_know_end
        else:
            complete = plain_is_completed(followed.work)
            running, forget = not (complete and call.may_know_end), forget or complete
        # The guard has it, and so has this expression.
        dropped = followed is not None and is_message and sys.getrefcount(followed.work) <= 2
        if changed and running:
            self._warn(
                "changed_in_flight",
                call,
                "its tensor was changed before the call was known to have finished\n"
                "  Keep the handle, and call its wait() before you use the tensor.",
            )
        elif dropped and running and call.name == "send" and not self._is_matched(call.entry):
            self._warn(
                "dropped_send",
                call,
                "its handle was dropped before the send had finished, so Gloo may never send it\n"
                "  Keep every handle that isend returns, and call its wait().",
            )
        if forget or changed or dropped:
            self.calls.pop(key, None)

    def _runs_unordered_on_gpu(self, call: _Launched) -> bool:
        """A later synchronous call would have made the stream wait for it."""
        work = call.on_gpu() if call.on_gpu else None
        later = self._journal.latest(1)[0].key != call.entry.key
        return work is not None and not later and not plain_is_completed(work)

    def _warn(self, kind: str, call: _Launched, text: str) -> None:
        name = {"send": "isend", "recv": "irecv"}.get(call.name, f"asynchronous {call.name}")
        text = f"{name} on rank {self._rank} at {call.site.text}: {text}"
        findings.warn(kind, text, [self._rank], topic=call.site.place)
