"""A reduction's signed sums on one rank: of its input before the call, and of its result after."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from commcheck._guard.data import readings
from commcheck._guard.data.readings import FLOATS, WORDS, Reading
from commcheck._guard.data.verdict import UNKNOWN, SignedSums
from commcheck._guard.model.descriptions import Description, fingerprint
from commcheck._guard.model.sites import Site
from commcheck._native import sums
from commcheck._torch.interception import Dispatched

SUMS = ("SUM", "AVG", "PREMUL_SUM")

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# Another backend may compress what it adds.
_PLAIN_BACKENDS = ("gloo", "nccl")


class SumPlan:
    """What all repetitions of a reduction share. It holds no tensor."""

    def __init__(
        self, call: Dispatched, size: int, group_rank: int, backend: str, site: Site
    ) -> None:
        inputs, outputs, dtype = call.inputs, call.outputs, call.inputs[0].dtype
        self.name, self.site, self.size, self.reduction = call.call, site, size, call.reduction
        self.shared = self.name.startswith("all_reduce")
        self.leads = group_rank == (call.peer or 0)
        self.has_result = self.leads or self.name != "reduce"
        self.subtracts = self.leads or self.name.startswith("reduce_scatter")
        self.dtype, self.kind = dtype, FLOATS.get(dtype, WORDS.get(dtype.itemsize, -1))
        self.required_hash = fingerprint("sums") - 1  # even: see csrc/host/guard_ledger.h
        tensors = [*inputs, *outputs]
        self.readable = (
            self.kind >= 0
            and all(readings.is_plain(each) and each.dtype == dtype for each in tensors)
            # Gloo takes a tensor for each device.
            and (len(outputs) == 1 or self.name.endswith("coalesced"))
        )
        counts = [each.numel() for each in inputs] if self.readable else []
        *self.firsts, self.count = itertools.accumulate(counts, initial=0)
        self.result_firsts = self.firsts
        if self.readable and self.name.startswith("reduce_scatter"):
            self._find_own_part(call, counts, group_rank)
        self.adds = backend in _PLAIN_BACKENDS and (
            self.reduction in SUMS
            if dtype in FLOATS
            else self.reduction == "SUM" and dtype in _INTEGERS
        )

    def _find_own_part(self, call: Dispatched, counts: list[int], group_rank: int) -> None:
        own = [each.numel() for each in call.outputs]
        if self.name == "reduce_scatter":
            fits = own == counts[group_rank : group_rank + 1]
            self.result_firsts = self.firsts[group_rank : group_rank + 1]
        else:
            fits = counts == [count * self.size for count in own]
            self.result_firsts = [
                a + n * group_rank for a, n in zip(self.firsts, own, strict=False)
            ]
        # Otherwise it is the backend's choice which elements meet.
        self.readable = fits and all(t.is_contiguous() for t in [*call.inputs, *call.outputs])

    def factor(self, premultiplier: float | None) -> float | None:
        """What the backend multiplies this rank's input by. None if the result is no known sum."""
        if not self.adds:
            return None
        if self.reduction == "SUM":
            return 1.0
        factor = 1 / self.size if self.reduction == "AVG" else premultiplier
        # The backend may round it to the dtype, which must not lose more than for any value.
        limits = torch.finfo(self.dtype)
        return factor if factor and limits.tiny <= abs(factor) <= limits.max else None


class Reduced:
    """Made before the call is launched. `seed` is 0 until the guards have met."""

    def __init__(self, plan: SumPlan, call: Dispatched, seed: int, factor: float | None) -> None:
        self.plan = plan
        self._scheme = plan.kind, plan.count, seed
        self._factor = factor if seed else None
        self.input: Reading | None = None
        self.result: Reading | None = None
        if plan.readable:
            self.input = readings.read(self._scheme, call.inputs, plan.firsts)
        self.readable = self.input is not None
        if not plan.readable and len(call.inputs) == 1:
            self.input = readings.read_values(call.inputs[0])

    def read(self, outputs: Sequence[torch.Tensor]) -> None:
        if self.readable:
            own = (outputs, self.plan.result_firsts) if self.plan.has_result else ((), ())
            self.result = readings.read(self._scheme, *own)

    def done(self) -> bool:
        return (not self.result or self.result.done()) and (not self.input or self.input.done())

    def describe(self) -> Description:
        plan = self.plan
        fields = {"call": plan.name}
        if not (self.readable and self.input and self.result):
            return Description(fields, plan.required_hash, sums=UNKNOWN)
        before, after, factor = self.input.summaries(), self.result.summaries(), self._factor or 1.0
        terms = sums.terms(
            self._scheme, before, after, plan.size, factor, plan.shared, plan.subtracts
        )
        found = SignedSums(*terms, plan.count, plan.size, plan.site.carries if plan.leads else None)
        if self._factor is None:
            found = found._replace(residual=0, tolerance=UNKNOWN.tolerance, residuals=b"")
        return Description(fields, plan.required_hash, found.checksum, sums=found)
