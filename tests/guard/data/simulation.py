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


def begin(parts, seed, call="all_reduce", reduction="SUM", factors=None):
    """Each rank's payload, with its input read."""
    size, payloads = len(parts), []
    for rank, part in enumerate(parts):
        root = size - 1 if call == "reduce" else None
        own = _own(part, call, rank, size)
        seen = Dispatched(call, None, [part], [own], root, reduction, True, -1, ())
        plan = SumPlan(seen, size, rank, "gloo", SITE)
        payloads.append(Reduced(plan, seen, seed, plan.factor(factors and factors[rank])))
    return payloads


def describe(payloads, result):
    for rank, payload in enumerate(payloads):
        if rank and payload.plan.shared:
            payload.result = payloads[0].result
        else:
            payload.read([_own(result, payload.plan.name, rank, len(payloads))])
    return [payload.describe() for payload in payloads]


def is_suspected(descriptions):
    """By the hashes that the ranks post."""
    hashes = [[1, d.required_hash, d.optional_hash, 0, *d.sums[:2]] for d in descriptions]
    return bool(functools.reduce(lambda one, other: native.merge(one, other)[1], hashes)[3])


def judge(descriptions):
    """The message that their full records give, if any."""
    verdict = judge_sums("call", dict(enumerate(each.sums.pack() for each in descriptions)), [])
    return verdict and verdict.message


def check(parts, result, *arguments, **options):
    descriptions = describe(begin(parts, *arguments, **options), result)
    return is_suspected(descriptions), judge(descriptions)


def _own(whole, call, rank, size):
    return whole.tensor_split(size)[rank] if call == "reduce_scatter_tensor" else whole
