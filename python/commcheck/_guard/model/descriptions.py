"""What ranks must agree on in each collective, and no more. Pure. Ranks are global ranks."""

import functools
import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from commcheck._guard.model import layouts
from commcheck._guard.model.layouts import Spec

T = TypeVar("T")

EVERYBODY = -1  # as the receiver of what a rank sends
_WORD = 2**64

# These pairs move the same bytes in the same way.
_SAME_AS = {"all_gather_into_tensor": "all_gather", "gather_into_tensor": "gather", "recv": "send"}


class Description(NamedTuple):
    fields: dict[str, Any]  # for messages; the hashes decide
    required_hash: int
    optional_hash: int = 0  # compared where both sides have one
    balance: int = 0  # of `sent` and `received`; all ranks' add up to zero
    sent: Mapping[int, str] | None = None  # by peer
    received: Mapping[int, str] | None = None
    flaw: str = ""  # a layout that the backend would misread, whatever the other ranks pass
    sums: Any = None  # a reduction's SignedSums


def fingerprint(*facts: object) -> int:
    digest = hashlib.blake2b(ascii(facts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") | 1


@functools.lru_cache(maxsize=2048)
def describe(
    call: str,
    reader: str,
    ranks: Sequence[int],
    group_rank: int,
    peer: int | None,
    reduction: str | None,
    raw_inputs: Sequence[tuple[Any, ...]],
    raw_outputs: Sequence[tuple[Any, ...]],
    splits: tuple[tuple[int, ...], ...] = (),
) -> Description | None:
    """None for arguments that the backend refuses before it tells any other rank."""
    inputs, outputs = [Spec(*raw) for raw in raw_inputs], [Spec(*raw) for raw in raw_outputs]
    if call.endswith("barrier"):
        return name_only(call)
    if peer is not None and not 0 <= peer < len(ranks):
        return None
    if call in ("send", "recv"):
        return _message(call, [*inputs, *outputs], reader)
    if not (outputs if call == "scatter" else inputs):
        return None
    if call.startswith(("reduce_scatter", "all_to_all")) and not outputs:
        return None

    if call.startswith("all_to_all"):
        description = _all_to_all(call, ranks, group_rank, inputs, outputs, splits)
    else:
        specs = _compared(call, inputs, outputs)
        orders = layouts.memory_order(call, inputs, outputs, group_rank, reader)
        fields = {
            "call": call,
            "root": None if peer is None else ranks[peer],
            "reduction": reduction or None,
            "dtype": _one_or_all([_name(each.dtype) for each in specs]),
            "shape": _one_or_all([tuple(each.shape) for each in specs]),
            "layout": _name_layout(specs, orders),
        }
        essentials: dict[str, Any] = {
            "call": _SAME_AS.get(call, call),
            "shape": _squeezed(specs),
            "reduction": None,
        }
        optional_hash = fingerprint(reduction) if reduction else 0
        if call == "broadcast":
            essentials["shape"], optional_hash = math.prod(specs[0].shape), _shape_hash(specs)
        description = Description(fields, fingerprint(fields | essentials), optional_hash)
    if reader == layouts.NCCL and call in ("scatter", "gather") and peer is not None:
        description = _with_part_layouts(
            description, call, ranks, group_rank, peer, inputs, outputs
        )
        if group_rank == peer:  # The root's own part is copied by value.
            inputs = _without(inputs, group_rank) if call == "scatter" else []
            outputs = _without(outputs, group_rank) if call == "gather" else []
    if misread := layouts.misreading(call, inputs, outputs, reader):
        # No other rank's hash equals this one, so none takes the call for agreed.
        unique = fingerprint(description.required_hash, ranks[group_rank])
        return description._replace(required_hash=unique, flaw=misread)
    return description


@functools.lru_cache(maxsize=256)
def name_only(call: str, kind: str = "") -> Description:
    return Description({"call": call}, fingerprint(kind or call))


def new_group(ranks: Sequence[int]) -> Description:
    return Description({"call": "new_group", "ranks": list(ranks)}, fingerprint(list(ranks)))


def claim_to_name(ranks: Sequence[int], connects: bool) -> Description:
    """Only the ranks that look for each other under a new group's name must agree on it."""
    group = new_group(ranks)
    return Description(group.fields, fingerprint("name"), group.required_hash if connects else 0)


def between_pairs(
    fields: dict[str, Any], rank: int, sent: Mapping[int, str], received: Mapping[int, str]
) -> Description:
    balance = sum(fingerprint(rank, peer, text) for peer, text in sent.items())
    balance -= sum(fingerprint(peer, rank, text) for peer, text in received.items())
    return Description(fields, fingerprint(fields["call"]), 0, balance % _WORD, sent, received)


def shares(total: int, splits: Sequence[int], size: int) -> Sequence[int]:
    """The rows of each rank in `all_to_all_single`."""
    return splits or [total // size] * size


def _compared(call: str, inputs: list[Spec], outputs: list[Spec]) -> list[Spec]:
    if call == "reduce_scatter" or call.endswith("coalesced"):
        return inputs
    if call in ("scatter", "reduce_scatter_tensor"):
        return outputs[:1]
    if layouts.is_uneven(call, outputs):
        return outputs  # every rank lists all the shapes
    return inputs[:1]


def _with_part_layouts(
    description: Description,
    call: str,
    ranks: Sequence[int],
    group_rank: int,
    root: int,
    inputs: list[Spec],
    outputs: list[Spec],
) -> Description:
    """NCCL moves each part as it lies, so the two ends of a link must agree, and no others."""
    listed, own = (inputs, outputs) if call == "scatter" else (outputs, inputs)
    if group_rank == root:
        parts = dict(zip(_without(ranks, root), _without(listed, root), strict=False))
    else:
        parts = {ranks[root]: own[0]}
    orders = {peer: part.order() for peer, part in parts.items()}
    texts = {
        peer: f"a layout with strides in the order {order}" if order else "a contiguous layout"
        for peer, order in orders.items()
    }
    unusual = {peer: text for peer, text in texts.items() if orders[peer]}
    # Contiguous parts add nothing, so that they also match those of `gather_into_tensor`.
    if (group_rank == root) == (call == "scatter"):
        balance = between_pairs(description.fields, ranks[group_rank], unusual, {}).balance
        return description._replace(balance=balance, sent=texts, received={})
    balance = between_pairs(description.fields, ranks[group_rank], {}, unusual).balance
    return description._replace(balance=balance, sent={}, received=texts)


def _without(values: Sequence[T], index: int) -> list[T]:
    return [*values[:index], *values[index + 1 :]]


def _message(call: str, specs: list[Spec], reader: str) -> Description | None:
    if len(specs) != 1 or (reader != layouts.NCCL and not specs[0].is_contiguous()):
        return None
    dtype, shape = _name(specs[0].dtype), tuple(specs[0].shape)
    layout = _name_layout(specs, [specs[0].order()])
    required_hash = fingerprint(dtype, math.prod(shape), layout)
    fields = {"call": call, "dtype": dtype, "shape": shape, "layout": layout}
    return Description(fields, required_hash, _shape_hash(specs))


def _shape_hash(specs: list[Spec]) -> int:
    """A flat buffer may stand for any shape."""
    return fingerprint(_squeezed(specs)) if len(specs[0].dimensions()) > 1 else 0


def _all_to_all(
    call: str,
    ranks: Sequence[int],
    group_rank: int,
    inputs: list[Spec],
    outputs: list[Spec],
    splits: tuple[tuple[int, ...], ...],
) -> Description:
    def amounts(specs: list[Spec], rows: Sequence[int]) -> dict[int, str]:
        if call == "all_to_all":
            parts = [(math.prod(each.shape), each.dtype) for each in specs]
        else:
            total, *row = specs[0].shape or (1,)
            parts = [(n * math.prod(row), specs[0].dtype) for n in shares(total, rows, len(ranks))]
        return {
            r: f"{n} x {_name(dtype)}" for r, (n, dtype) in zip(ranks, parts, strict=False) if n
        }

    sent, received = map(amounts, (inputs, outputs), splits or ((), ()))
    return between_pairs({"call": call}, ranks[group_rank], sent, received)


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _squeezed(specs: Sequence[Spec]) -> list[tuple[int, ...]]:
    """Dimensions of size 1 move no value: a root's `tensor(5)` may go into `zeros(1)`."""
    return [tuple(size for size in each.shape if size != 1) for each in specs]


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(set(values)) == 1 else values


def _name_layout(specs: Sequence[Spec], orders: list[tuple[int, ...] | None]) -> str | None:
    if specs[0].strides is None:
        return "sparse"
    if not any(orders):
        return None
    return f"non-contiguous, with strides in the order {_one_or_all(orders)}"
