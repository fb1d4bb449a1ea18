"""The public calls. `import commcheck` loads them on first use."""

from commcheck._buffers import checksum
from commcheck._ops.barrier import safe_barrier
from commcheck._ops.directories.tmpdir import shared_tmpdir
from commcheck._ops.exchanges import safe_all_to_all, safe_scatter
from commcheck._ops.native import ordinary_calls
from commcheck._ops.objects import (
    safe_all_gather_object,
    safe_broadcast_object,
    safe_gather_object,
)
from commcheck._ops.pickling.collectives import broadcast_object
from commcheck._ops.reductions import safe_all_reduce, safe_reduce_scatter
from commcheck._ops.results import as_list, collect_results, gather_parts
from commcheck._ops.strings import safe_broadcast_str
from commcheck._ops.sync import assert_same, run_once
from commcheck._ops.tensors import safe_all_gather, safe_broadcast, safe_gather

__all__ = [
    "as_list",
    "assert_same",
    "broadcast_object",
    "checksum",
    "collect_results",
    "gather_parts",
    "ordinary_calls",
    "run_once",
    "safe_all_gather",
    "safe_all_gather_object",
    "safe_all_reduce",
    "safe_all_to_all",
    "safe_barrier",
    "safe_broadcast",
    "safe_broadcast_object",
    "safe_broadcast_str",
    "safe_gather",
    "safe_gather_object",
    "safe_reduce_scatter",
    "safe_scatter",
    "shared_tmpdir",
]
