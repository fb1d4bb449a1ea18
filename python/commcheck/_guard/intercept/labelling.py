"""Adds to a call's place what the call carries."""

from __future__ import annotations

import functools
from typing import Any

from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.labels import Labeller, find_labeller
from commcheck._guard.model.label import Label
from commcheck._guard.model.sites import Site
from commcheck._torch.interception import Dispatched

_MOST_PLACES = 4096

# For calls that are planned each time. The site keeps the id of its frames in use.
_labellers: dict[tuple[object, ...], tuple[Site, Labeller | None]] = {}


def label(guard: RankGuard, call: Dispatched, site: Site) -> tuple[Site, Labeller | None]:
    """Also returns how to label the call's repetitions."""
    tensors = call.inputs or call.outputs
    if not tensors or call.call.endswith("barrier"):
        return site, None
    key = id(site.frames), call.call, tensors[0].dtype, int(tensors[0].numel())
    if (known := _labellers.get(key)) is None:
        if len(_labellers) >= _MOST_PLACES:
            _labellers.clear()
        known = _labellers[key] = site, find_labeller(tensors[0], site.from_autograd)
    if (labeller := known[1]) is None:
        return site, None
    return site.carrying(labeller(tensors[0])), functools.partial(_contained, guard, labeller)


def _contained(guard: RankGuard, labeller: Labeller, tensor: Any) -> Label | None:
    try:
        return labeller(tensor)
    except Exception as error:
        if not guard.coverage.contain(error):
            raise
        return None
