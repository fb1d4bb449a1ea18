"""mmengine's distributed calls, checked. On one rank they need no process group."""

import sys
import weakref
from typing import Any

import numpy as np
from mmengine.dist import get_world_size

from commcheck._base import log
from commcheck._comm import Call
from commcheck._ops import broadcast_object
from commcheck._torch import untraced
from commcheck.integrations._mmengine_results import collect_in_turn, wrong_counts

_warned: "weakref.WeakSet[type]" = weakref.WeakSet()


@untraced
def collect_results(part: Any, size: int, device: str, tmpdir: str | None) -> Any:
    if device not in ("cpu", "gpu", "npu"):
        raise NotImplementedError(f"device must be 'cpu', 'gpu' or 'npu', not {device!r}")
    assert device == "cpu" or tmpdir is None, f"tmpdir should be None when device is {device}"
    if get_world_size() == 1:
        if len(part) > size:
            raise wrong_counts("collect_results", {0: len(part)}, size)
        return part[:size]
    # A metric may keep one result for each batch, and is given the data set's size all the same.
    metric = _metric_in(sys._getframe(2).f_locals)
    with Call("collect_results", None, None, None) as call:
        results = collect_in_turn(call, part, size, short=metric is not None)
    if metric and results is not None and len(results) < size and metric not in _warned:
        _warned.add(metric)
        log.warn(
            f"commcheck: {metric.__name__} has {len(results)} results for {size} samples. Unless "
            "it keeps one result for each batch or skips samples on purpose, results are missing."
        )
    return results


@untraced
def broadcast_object_list(data: list[Any], src: int, group: Any) -> None:
    assert isinstance(data, list), f"data must be a list, not {type(data).__name__}"
    if get_world_size(group) > 1:
        with Call("broadcast_object_list", group, None, None) as call:
            root = call.group_rank_of(src, "src")
            call.agree(root, None, (len(data),))
            data[:] = broadcast_object(call, root, data)


@untraced
def sync_random_seed(group: Any) -> int:
    seed = np.random.randint(2**31)  # on every rank, or their later draws would change
    if get_world_size(group) > 1:
        with Call("sync_random_seed", group, None, None) as call:
            seed = broadcast_object(call, 0, seed)
    return seed


def _metric_in(variables: Any) -> type | None:
    """The class of the metric whose method has these local variables."""
    metrics = sys.modules.get("mmengine.evaluator.metric")
    caller = variables.get("self")
    return type(caller) if metrics and isinstance(caller, metrics.BaseMetric) else None
