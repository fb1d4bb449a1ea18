"""`--data`: digests of what a call sends and of what arrives, for calls that add nothing up."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from commcheck._buffers import checksum, cuda
from commcheck._guard.data import readings
from commcheck._guard.model import descriptions
from commcheck._guard.model.descriptions import EVERYBODY, Description, fingerprint
from commcheck._torch.interception import Dispatched, unobserved

_ONE_CHUNK = 1 << 62

_receiving: "weakref.WeakValueDictionary[int, Digests]" = weakref.WeakValueDictionary()


class _Checksums:
    """Of some tensors for each rank. On a GPU they are only queued."""

    def __init__(self, parts: dict[int, Sequence[torch.Tensor]]) -> None:
        self._counts = {rank: len(row) for rank, row in parts.items()}
        self._launch: Any = None
        with unobserved():
            tensors = [each.detach() for row in parts.values() for each in row]
            if tensors and tensors[0].is_cuda:
                buffers = list(map(cuda.cuda_buffer, tensors))
                self._launch = cuda.launch_digests(buffers, _ONE_CHUNK).launch
            else:
                self._values = list(map(checksum, tensors))

    def done(self) -> bool:
        return self._launch is None or bool(self._launch.done())

    def by_rank(self) -> dict[int, str]:
        values = iter(map(sum, self._launch.digests()) if self._launch else self._values)
        return {
            rank: "+".join(f"{next(values):08x}" for _ in range(count))
            for rank, count in self._counts.items()
        }


def _can_read(tensors: Sequence[torch.Tensor]) -> bool:
    if not all(readings.is_plain(each) and readings.has_memory(each) for each in tensors):
        return False
    return all(each.is_cpu for each in tensors) or readings.kernel_for(tensors) is not None


class Digests:
    """Made before the call is launched. `read` is for when it has finished."""

    def __init__(
        self, call: Dispatched, ranks: Sequence[int], group_rank: int, readable: bool
    ) -> None:
        # Without the tensors, which the program may free.
        self._call = call._replace(inputs=(), outputs=(), group=None)  # type: ignore[arg-type]
        self._ranks = ranks
        self._group_rank = group_rank
        self.name = "send" if call.call == "recv" else call.call.replace("_into_tensor", "")
        self.readable = readable and _can_read([*call.inputs, *call.outputs])
        if not call.call.endswith("coalesced") and call.call not in ("scatter", "all_to_all"):
            self.readable &= len(call.inputs) <= 1  # Gloo takes a tensor for each device
        # `[torch.zeros(n)] * size` is one tensor, and only its last value stays.
        filled = [each.data_ptr() for each in call.outputs if self.readable and each.numel()]
        self.readable &= len(set(filled)) == len(filled)
        self._sent = _Checksums(self._outgoing(call) if self.readable else {})
        self._received = _Checksums({})

    def claim_buffer(self, buffer: torch.Tensor) -> None:
        """For a receive that is waited for later. Several may share a buffer that nobody reads."""
        address = buffer.data_ptr() if self.readable else 0
        if address and (other := _receiving.setdefault(address, self)) is not self:
            self.readable = other.readable = False

    def read(self, outputs: Sequence[torch.Tensor]) -> None:
        self.readable = self.readable and _can_read(outputs)
        if self.readable:
            self._received = _Checksums(self._incoming(self._call._replace(outputs=outputs)))

    def done(self) -> bool:
        return self._received.done() and self._sent.done()

    def describe(self) -> Description:
        fields = {"call": self.name}
        if not self.readable:
            return Description(fields, fingerprint(self.name))
        rank = self._ranks[self._group_rank]
        sent, received = self._sent.by_rank(), self._received.by_rank()
        if self.name != "broadcast" and not self.name.startswith("all_gather"):
            return descriptions.between_pairs(fields, rank, sent, received)
        # Every rank ends up with the same, and each vouches for its own part.
        whole = {**received, rank: sent[EVERYBODY]} if sent else received
        optional_hash = fingerprint(sorted(whole.items()))
        return Description(fields, fingerprint(self.name), optional_hash, 0, sent, received)

    def _outgoing(self, call: Dispatched) -> dict[int, Sequence[torch.Tensor]]:
        if self.name == "broadcast":
            return {EVERYBODY: call.inputs} if call.peer == self._group_rank else {}
        if self.name.startswith("all_gather"):
            return {EVERYBODY: call.inputs}
        if not call.inputs:
            return {}
        if call.peer is not None and self.name != "scatter":
            return {self._ranks[call.peer]: call.inputs}
        return self._by_rank(call.inputs, call.extra[:1])

    def _incoming(self, call: Dispatched) -> dict[int, Sequence[torch.Tensor]]:
        if not call.outputs or (self.name == "broadcast" and call.peer == self._group_rank):
            return {}
        if self.name == "gather" and call.peer != self._group_rank:  # the output is a placeholder
            return {}
        if call.peer is not None and self.name != "gather":
            return {self._ranks[call.peer]: call.outputs}
        return self._by_rank(call.outputs, call.extra[1:])

    def _by_rank(
        self, tensors: Sequence[torch.Tensor], splits: Sequence[Sequence[int]]
    ) -> dict[int, Sequence[torch.Tensor]]:
        size = len(self._ranks)
        parts: list[Sequence[torch.Tensor]]
        with unobserved():
            if splits:
                rows = descriptions.shares(len(tensors[0]), splits[0], size)
                parts = [[part] for part in tensors[0].split(list(rows))]
            elif "_into_tensor" in self._call.call:
                tables = [each.reshape(size, each.numel() // size) for each in tensors]
                parts = [[table[group_rank] for table in tables] for group_rank in range(size)]
            else:
                count = len(tensors) // size
                parts = [
                    tensors[group_rank * count : (group_rank + 1) * count]
                    for group_rank in range(size)
                ]
        return dict(zip(self._ranks, parts, strict=True))
