"""Names the rank that first feeds NaN or infinity into a reduction.

It is only a warning: correct programs reduce NaN, and then skip the step.
"""

from __future__ import annotations

import collections
import dataclasses
import re
import struct
from typing import Any

import torch

from commcheck._base import clip
from commcheck._guard.data import readings
from commcheck._guard.data.readings import Reading
from commcheck._guard.data.reductions import SUMS, Reduced, SumPlan
from commcheck._guard.model.modes import modes
from commcheck._native import sums
from commcheck._status import findings
from commcheck._torch.interception import is_capturing

# These scale losses in ways of their own. Halving the scale ends an overflow within so many steps.
_OTHER_SCALERS = re.compile(r"\((deepspeed|megatron|apex|fairscale|fairseq|colossalai):")
_LONGEST_OVERFLOW = 40
_RECOVERY = 64  # finite calls in a row, after which a NaN is no longer the one that was received
_MOST_LOSSES = 64
_MOST_CALLS = 4096


@dataclasses.dataclass
class ScaledStep:
    """From one `GradScaler.scale` that follows an `update` to the next."""

    losses: list[Reading] = dataclasses.field(default_factory=list)
    scale: Reading | None = None
    updated: bool = False
    overflowed: bool = False
    received: bool = False  # whether a result has had another rank's overflow

    def is_ordinary(self) -> bool:
        """Whether a lower scale may end the overflow."""
        if any(sums.nonfinite(each.summaries()) for each in self.losses if each.done()):
            return False
        if self.scale and self.scale.done():
            return bool(struct.unpack_from("d", self.scale.summaries(), 8)[0] >= 1)  # its square
        return True


class NonfiniteFinder:
    def __init__(self) -> None:
        self.step: ScaledStep | None = None
        self._received: set[str] = set()  # calls whose last result had another rank's
        self._runs: collections.Counter[str] = collections.Counter()  # calls in a row that fed one
        self._finite_calls = 0
        self._warned: set[tuple[str, bool]] = set()

    def note_scaling(self, loss: Any, scale: Any) -> None:
        if self.step is None or self.step.updated:
            self.step = ScaledStep()
        if not modes.data or not isinstance(loss, torch.Tensor) or is_capturing():
            return
        if len(self.step.losses) < _MOST_LOSSES and (reading := readings.read_values(loss)):
            self.step.losses.append(reading)
        if self.step.scale is None and isinstance(scale, torch.Tensor):
            self.step.scale = readings.read_values(scale)

    def note_update(self) -> None:
        if self.step is None or self.step.updated:
            self.step = ScaledStep()
        self.step.updated = True

    def forget(self) -> None:
        self._received.clear()
        self._runs.clear()
        self._warned.clear()

    def inspect(self, call: Reduced, rank: int, step: ScaledStep | None, in_step: bool) -> None:
        """`step` is that of the call's launch, and `in_step` whether its update was yet to come."""
        plan = call.plan
        fed = _fault_in(call.input, plan)
        got = _fault_in(call.result, plan) if call.readable else None
        if not (fed or got or self._received or self._runs):
            return
        key = f"{plan.site.text} {plan.count}"
        if not (fed or got):
            self._received.discard(key)
            self._runs.pop(key, None)
            self._finite_calls += 1
            if self._finite_calls > _RECOVERY:
                self._received.clear()
            return
        self._finite_calls = 0
        if step and (in_step or step.overflowed):
            step.overflowed = True
            step.received |= not fed
            if step.received or step.is_ordinary():
                return
        if len(self._received) + len(self._runs) > _MOST_CALLS:
            self.forget()
        if not fed:
            self._received.add(key)
            self._runs.pop(key, None)
            return
        self._runs[key] += 1
        may_be_scaled = plan.dtype != torch.bfloat16 and _OTHER_SCALERS.search(plan.site.text)
        # A step in which a scaler has overflowed is skipped, so nothing is passed on from it.
        if self._received and not (step and step.overflowed):
            return
        is_new = (place := (plan.site.place, fed[1])) not in self._warned
        if is_new and not (may_be_scaled and self._runs[key] < _LONGEST_OVERFLOW):
            self._warned.add(place)
            _warn(plan, rank, *fed)


def _fault_in(reading: Reading | None, plan: SumPlan) -> tuple[int, bool] | None:
    """The first index that is not finite, and whether there is a NaN. A minimum may be infinite."""
    found = sums.nonfinite(reading.summaries()) if reading else None
    return found if found and (found[1] or plan.reduction in SUMS) else None


def _warn(plan: SumPlan, rank: int, index: int, is_nan: bool) -> None:
    what, site = "NaN" if is_nan else "infinity", plan.site
    name = site.carries.name_at(index) if site.carries and plan.readable else ""
    text = (
        f"rank {rank} feeds {what} into {plan.name} at {site.place}: the first value that is not "
        f"finite is element {index}{f', in {clip(name, 80)}' if name else ''}"
    )
    findings.warn("not_finite", text, [rank], f"{what} {site.place}")
