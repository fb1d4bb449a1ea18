"""The public calls. `import commcheck` loads them on first use."""

from commcheck._buffers.checksum import checksum
from commcheck._ops.barrier import safe_barrier
from commcheck._ops.directories.tmpdir import shared_tmpdir
from commcheck._ops.objects import (
    safe_all_gather_object,
    safe_broadcast_object,
    safe_gather_object,
)
from commcheck._ops.results import collect_results
from commcheck._ops.strings import safe_broadcast_str
from commcheck._ops.sync import assert_same, run_once
from commcheck._ops.tensors import safe_all_gather, safe_broadcast, safe_gather
from commcheck._torch.dynamo import untraced

__all__ = [
    "assert_same",
    "checksum",
    "collect_results",
    "run_once",
    "safe_all_gather",
    "safe_all_gather_object",
    "safe_barrier",
    "safe_broadcast",
    "safe_broadcast_object",
    "safe_broadcast_str",
    "safe_gather",
    "safe_gather_object",
    "shared_tmpdir",
]

for _name in __all__:
    untraced(globals()[_name])
