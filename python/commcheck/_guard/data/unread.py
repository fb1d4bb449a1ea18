"""Asynchronous calls whose results have not been read yet.

A result may be read only when it is complete, and before the program can change it. Where that is
not certain, the call goes unchecked. Nothing here keeps a tensor or a work alive.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from commcheck._guard.model.descriptions import Description
from commcheck._torch.interception import version_of

_MOST_CALLS = 512


class Payload(Protocol):
    """What one call sends and delivers."""

    readable: bool  # it may be set to False until `describe`

    def read(self, outputs: Sequence[torch.Tensor]) -> None: ...

    def done(self) -> bool: ...

    def describe(self) -> Description: ...


def _ranges(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    return [(at := each.data_ptr(), at + each.nbytes) for each in tensors if each.nbytes]


def overlap(tensors: Sequence[torch.Tensor]) -> bool:
    ranges = sorted(_ranges(tensors))
    return any(one[1] > other[0] for one, other in itertools.pairwise(ranges))


class LateResult:
    """A result that is read when the program first waits for it."""

    def __init__(
        self,
        payload: Payload,
        outputs: Sequence[torch.Tensor],
        finish: Callable[..., None],
        chains: bool,
    ) -> None:
        """It `chains` if a callback of the work's future runs in order with the device."""
        self.payload, self.finish, self.chains = payload, finish, chains
        self.future: Any = None  # stands in for the work's own
        self.storages = {each.untyped_storage().data_ptr() for each in outputs}
        self._outputs = [(weakref.ref(each), version_of(each)) for each in outputs]
        self._device = outputs[0].get_device() if outputs[0].is_cuda else None
        self._reader: object = None

    def take(self) -> list[torch.Tensor] | None:
        """Just before a wait: the tensors to read after it. None for any wait but the first."""
        stream = (
            None if self._device is None else torch.cuda.current_stream(self._device).cuda_stream
        )
        reader = threading.get_ident(), stream
        if self._reader is not None:
            if reader != self._reader and self.future is None:
                self.payload.readable = False  # this one is not ordered after the reading
            return None
        self._reader, known, self._outputs = reader, self._outputs, []
        self.storages = set()
        # The program may have learnt of the call's end in another way, and used the result.
        kept = [t for ref, old in known if (t := ref()) is not None and version_of(t) == old >= 0]
        self.payload.readable &= len(kept) == len(known)
        return kept


class UnreadResults:
    def __init__(self) -> None:
        self.by_work: dict[int, tuple[weakref.ref[Any], list[LateResult]]] = {}  # by its id
        self._written: dict[Payload, list[tuple[int, int]]] = {}
        self._late: dict[Payload, LateResult] = {}

    def begin(self, payload: Payload, tensors: Sequence[torch.Tensor]) -> None:
        """A call that uses memory which another may still be writing spoils both."""
        if self._written:
            own = _ranges(tensors)
            for other, ranges in self._written.copy().items():
                if any(a < d and c < b for a, b in own for c, d in ranges):
                    payload.readable = other.readable = False
                    self.end(other)

    def add(self, payload: Payload, outputs: Sequence[torch.Tensor]) -> None:
        if len(self._written) >= _MOST_CALLS:
            oldest = next(iter(self._written.copy()))
            oldest.readable = False
            self.end(oldest)
        self._written[payload] = _ranges(outputs)

    def end(self, payload: Payload) -> None:
        self._written.pop(payload, None)
        self._late.pop(payload, None)

    def await_wait(self, work: Any, late: LateResult) -> None:
        key = id(work)
        alive = weakref.ref(work, lambda _: self.by_work.pop(key, None))
        self.by_work.setdefault(key, (alive, []))[1].append(late)
        if late.payload in self._written:
            self._late[late.payload] = late

    def of_work(self, work: Any) -> list[LateResult]:
        """Coalesced calls share one."""
        found = self.by_work.get(id(work))
        return found[1] if found else []

    def of_tensor(self, tensor: torch.Tensor) -> LateResult | None:
        if not self._late or type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return None
        storage = tensor.untyped_storage().data_ptr()
        found = [each for each in self._late.copy().values() if storage in each.storages]
        return found[0] if len(found) == 1 else None  # else it may be waiting for only one of them

    def clear(self) -> None:
        for table in (self.by_work, self._written, self._late):
            table.clear()
