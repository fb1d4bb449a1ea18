"""`--data`: NaN in what is reduced, and digests of what is sent and of what arrives."""

import weakref
from collections.abc import Sequence

import torch

from commcheck._base import log
from commcheck._buffers import checksum
from commcheck._guard.model import descriptions
from commcheck._guard.model.descriptions import EVERYBODY, Description, fingerprint
from commcheck._guard.model.sites import Site
from commcheck._torch.interception import Dispatched, is_coalescing, unobserved

_MOST_WARNINGS = 100

_receiving: "weakref.WeakValueDictionary[int, Digests]" = weakref.WeakValueDictionary()


class NanFinder:
    def __init__(self) -> None:
        self.infected = False  # whether the last reduction has given this rank another's NaN
        self._warned: set[str] = set()

    def inspect(self, call: Dispatched, site: Site, rank: int) -> None:
        """Only a warning: correct programs reduce NaN, and skip such a step."""
        if self.infected or site.text in self._warned or len(self._warned) >= _MOST_WARNINGS:
            return
        if text := find_nan(call.inputs):
            self._warned.add(site.text)
            log.warn(
                f"commcheck guard: warning: rank {rank} feeds NaN into {call.call} at {site.text}: "
                f"it has {text}"
            )


def find_nan(tensors: Sequence[torch.Tensor]) -> str:
    with unobserved():
        for tensor in tensors:
            values = tensor._values() if tensor.is_sparse else tensor
            # One pass that allocates nothing clears most tensors. float8 has no sum.
            if not values.is_floating_point() or (values.itemsize > 1 and not values.sum().isnan()):
                continue
            if (found := values.isnan()).any():
                first = int(found.flatten().to(torch.uint8).argmax())
                return (
                    f"{int(found.sum())} NaN in {values.numel()} values, the first at index {first}"
                )
    return ""


def is_readable(call: Dispatched) -> bool:
    """A call that is being coalesced has not run when it returns."""
    tensor = (call.inputs or call.outputs)[0]
    return (tensor.is_cpu or tensor.is_cuda) and not is_coalescing(call.group)


def has_digests(call: Dispatched) -> bool:
    """What `reduce` and `reduce_scatter` deliver, no other rank has."""
    return not call.call.startswith("reduce") and not call.call.endswith("barrier")


class Digests:
    """Made before the call is launched. `describe` is for when it has finished."""

    def __init__(
        self, call: Dispatched, ranks: Sequence[int], group_rank: int, readable: bool
    ) -> None:
        self.outputs = call.outputs
        self._call = call
        self._ranks = ranks
        self._group_rank = group_rank
        self.name = "send" if call.call == "recv" else call.call.replace("_into_tensor", "")
        tensors = [*call.inputs, *call.outputs]
        self.readable = readable and all(each.layout is torch.strided for each in tensors)
        if not call.call.endswith("coalesced") and call.call not in ("scatter", "all_to_all"):
            self.readable &= len(call.inputs) <= 1  # Gloo takes a tensor for each device
        # `[torch.zeros(n)] * size` is one tensor, and only its last value stays.
        filled = [each.data_ptr() for each in call.outputs if self.readable and each.numel()]
        self.readable &= len(set(filled)) == len(filled)
        self._sent = self._digests(self._outgoing()) if self.readable else {}

    def claim_buffer(self) -> None:
        """For a receive that is waited for later. Several may share a buffer that nobody reads."""
        address = self.outputs[0].data_ptr() if self.readable else 0
        if address and (other := _receiving.setdefault(address, self)) is not self:
            self.readable = other.readable = False

    def describe(self) -> Description:
        fields = {"call": self.name}
        if not self.readable:
            return Description(fields, fingerprint(self.name))
        if self.name.startswith("all_reduce"):
            result = self._digests({0: self._call.outputs})[0]
            return Description(
                {**fields, "result": result}, fingerprint(self.name), fingerprint(result)
            )
        rank, sent = self._ranks[self._group_rank], self._sent
        received = self._digests(self._incoming())
        if self.name != "broadcast" and not self.name.startswith("all_gather"):
            return descriptions.between_pairs(fields, rank, sent, received)
        # Every rank ends up with the same, and each vouches for its own part.
        whole = {**received, rank: sent[EVERYBODY]} if sent else received
        optional_hash = fingerprint(sorted(whole.items()))
        return Description(fields, fingerprint(self.name), optional_hash, 0, sent, received)

    def _outgoing(self) -> dict[int, Sequence[torch.Tensor]]:
        call = self._call
        if self.name == "broadcast":
            return {EVERYBODY: call.inputs} if call.peer == self._group_rank else {}
        if self.name.startswith("all_gather"):
            return {EVERYBODY: call.inputs}
        if self.name.startswith("all_reduce") or not call.inputs:
            return {}
        if call.peer is not None and self.name != "scatter":
            return {self._ranks[call.peer]: call.inputs}
        return self._by_rank(call.inputs, call.extra[:1])

    def _incoming(self) -> dict[int, Sequence[torch.Tensor]]:
        call = self._call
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

    def _digests(self, parts: dict[int, Sequence[torch.Tensor]]) -> dict[int, str]:
        with unobserved():
            return {
                rank: "+".join(f"{checksum(each.detach()):08x}" for each in tensors)
                for rank, tensors in parts.items()
            }
