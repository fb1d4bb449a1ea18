"""Adds to a call's place what the call carries."""

from __future__ import annotations

import functools
from typing import Any

import torch

from commcheck._guard.intercept.rank_guard import RankGuard
from commcheck._guard.labels import Labeller, find_labeller, key_of_group
from commcheck._guard.model.label import OBJECT, PLACE, Label, named
from commcheck._guard.model.sites import Site
from commcheck._torch.interception import Dispatched

_MOST_PLACES = 4096

# For calls that are planned each time. The site keeps the id of its frames in use.
_labellers: dict[tuple[object, ...], tuple[Site, Labeller | None]] = {}


def label(guard: RankGuard, call: Dispatched, site: Site) -> tuple[Site, Labeller | None]:
    """Also returns how to label the call's repetitions."""
    tensors = call.inputs or call.outputs
    labeller = _labeller(call, site) if tensors and not call.call.endswith("barrier") else None
    carried = labeller and labeller(tensors[0])
    if not labeller and call.call == "broadcast" and tensors[0].dtype is torch.int64:
        carried = named(OBJECT, "")  # it could be taken for the sizes of objects
    site = site.carrying(carried).on_group(guard.made_at.get(call.group, ""))
    return site, labeller and functools.partial(_contained, guard, labeller)


def label_creation(site: Site) -> Site:
    """Groups of the same ranks are told apart only by where they are made."""
    return site.carrying(key_of_group() or named(PLACE, str(site.label)))


def _labeller(call: Dispatched, site: Site) -> Labeller | None:
    tensors = call.inputs or call.outputs
    key = id(site.frames), call.call
    if (known := _labellers.get(key)) is None:
        if len(_labellers) >= _MOST_PLACES:
            _labellers.clear()
        known = _labellers[key] = site, find_labeller(tensors[0], site.from_autograd)
    return known[1]


def _contained(guard: RankGuard, labeller: Labeller, tensor: Any) -> Label | None:
    try:
        return labeller(tensor)
    except Exception as error:
        if not guard.coverage.contain(error):
            raise
        return None
