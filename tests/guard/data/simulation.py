"""Reductions among any number of ranks in one process, judged by the guard's own code."""

import functools

import torch

from commcheck._guard.data.reductions import Reduced, SumPlan
from commcheck._guard.data.verdict import judge_sums
from commcheck._guard.model.sites import Site
from commcheck._native import guard as native
from commcheck._torch.interception import Dispatched

SITE = Site("here", 0, False, False)
WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def flip(tensor, index, bit):
    words = tensor.view(WORDS[tensor.itemsize])
    words[index] ^= torch.tensor(1).bitwise_left_shift(bit).to(words.dtype)


def chain(parts, damage=None):
    """Adds as a ring does. `damage` may change the partial sum that travels the middle link."""
    total = parts[0].clone()
    for hop, part in enumerate(parts[1:]):
        if damage and hop == (len(parts) - 1) // 2:
            damage(total)
        total += part
    return total


def tree(parts):
    half = len(parts) // 2
    return tree(parts[:half]) + tree(parts[half:]) if half else parts[0]


def wide(parts):
    """As a switch does, which rounds only once."""
    return chain([each.double() for each in parts]).to(parts[0].dtype)


def check(parts, result, seed, call="all_reduce", reduction="SUM", factors=None):
    """Whether the posted hashes raise suspicion, and the message that the full records give."""
    size, hashes, terms = len(parts), [], {}
    for rank, part in enumerate(parts):
        own = result.tensor_split(size)[rank] if call == "reduce_scatter_tensor" else result
        root = size - 1 if call == "reduce" else None
        seen = Dispatched(call, None, [part], [own], root, reduction, True, -1, ())
        plan = SumPlan(seen, size, rank, "gloo", SITE)
        payload = Reduced(plan, seen, seed, plan.factor(factors and factors[rank]))
        payload.read([own])
        found = payload.describe()
        hashes.append([1, found.required_hash, found.optional_hash, 0, *found.sums[:2]])
        terms[rank] = found.sums.pack()
    merged = functools.reduce(lambda one, other: native.merge(one, other)[1], hashes)
    verdict = judge_sums(call, terms, [])
    return bool(merged[3]), verdict and verdict.message
