"""Compares the parts of sharded tensors, between the ranks that hold the same part."""

from typing import Any

from commcheck._base import MismatchError, ranks_by_value
from commcheck._comm import Call
from commcheck._ops.pickling.collectives import gather_objects
from commcheck._ops.values.difference import first_difference
from commcheck._ops.values.digests import Digester
from commcheck._protocol import odd_ones_out


def compare_shards(call: Call, whole: Digester, value: Any) -> MismatchError | None:
    """`whole` has found the rest of `value` equal, so all ranks know of the same layouts."""
    for layout, positions in sorted(whole.layouts.items()):
        digester = Digester(whole.strict, layout)
        # Tensors on different meshes of one shape are compared only where all their parts agree.
        own = repr(positions), digester.digest(value) if any(positions) else ""
        notes = dict(zip(call.comm.ranks, gather_objects(call, None, own), strict=True))
        for holders in ranks_by_value({rank: note[0] for rank, note in notes.items()}).values():
            if odd := odd_ones_out({rank: notes[rank][1] for rank in holders}):
                return first_difference(call, digester, value, odd, holders)
    return None
