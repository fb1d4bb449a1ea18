"""The public calls that `import commcheck` loads on first use."""

from commcheck._checksum import checksum
from commcheck._collectives.barrier import safe_barrier
from commcheck._collectives.objects import (
    safe_all_gather_object,
    safe_broadcast_object,
    safe_gather_object,
)
from commcheck._collectives.strings import safe_broadcast_str
from commcheck._collectives.tensors import safe_all_gather, safe_broadcast, safe_gather
from commcheck._frameworks.results import collect_results
from commcheck._frameworks.sync import assert_same, run_once
from commcheck._frameworks.tmpdir import shared_tmpdir
from commcheck._guard import guard
from commcheck._torch_compile import untraced

__all__ = [
    "assert_same",
    "checksum",
    "collect_results",
    "guard",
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
