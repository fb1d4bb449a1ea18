"""Makes mmengine collect results, broadcast objects and sync seeds with checked calls."""

import inspect
from typing import Any

from commcheck._comm import watch

__all__ = ["install"]


def install() -> None:
    """Call this on every rank, before or after importing mmengine and creating the process group.

    Signatures and healthy results stay the same. It also calls `commcheck.watch()`. Calling it
    again changes nothing.
    """
    from mmengine.dist import dist

    pairs = [(getattr(dist, name), replacement) for name, replacement in _REPLACEMENTS.items()]
    for original, replacement in pairs:
        if list(inspect.signature(original).parameters) != list(
            inspect.signature(replacement).parameters
        ):
            raise RuntimeError(
                f"this mmengine is not supported: its {original.__name__} takes "
                f"{inspect.signature(original)}, unlike that of mmengine 0.10"
            )
    # Callers hold these functions under their own names, so the functions themselves must change.
    for original, replacement in pairs:
        original.__code__ = replacement.__code__
    watch()


# These bodies run with mmengine's globals and defaults, so each imports what it uses.


def _collect_results(results: Any, size: int, device: str, tmpdir: str | None) -> Any:
    from commcheck.integrations import _mmengine_calls

    return _mmengine_calls.collect_results(results, size, device, tmpdir)


def _collect_results_cpu(result_part: Any, size: int, tmpdir: str | None) -> Any:
    from commcheck.integrations import _mmengine_calls

    return _mmengine_calls.collect_results(result_part, size, "cpu", tmpdir)


def _collect_results_gpu(result_part: Any, size: int) -> Any:
    from commcheck.integrations import _mmengine_calls

    return _mmengine_calls.collect_results(result_part, size, "gpu", None)


def _broadcast_object_list(data: list[Any], src: int, group: Any) -> None:
    from commcheck.integrations import _mmengine_calls

    _mmengine_calls.broadcast_object_list(data, src, group)


def _sync_random_seed(group: Any) -> int:
    from commcheck.integrations import _mmengine_calls

    return _mmengine_calls.sync_random_seed(group)


_REPLACEMENTS: dict[str, Any] = {
    "collect_results": _collect_results,
    "collect_results_cpu": _collect_results_cpu,
    "collect_results_gpu": _collect_results_gpu,
    "broadcast_object_list": _broadcast_object_list,
    "sync_random_seed": _sync_random_seed,
}
