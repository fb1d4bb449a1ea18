"""The reductions of csrc/reduce, by torch's element-wise kernels. Those round as IEEE 754 says."""

from collections.abc import Callable, Sequence

import torch

_COMBINE: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
# torch has no arithmetic for these, and signed integers wrap alike.
_SIGNED = {"uint16": "int16", "uint32": "int32", "uint64": "int64"}
_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ROUNDS_TO_LARGEST_E4M3 = 464


def fold(dtype: str, op: str, out: torch.Tensor, sources: Sequence[torch.Tensor]) -> None:
    """Queues work on the current stream. All are flat bytes, and `out` may be one of `sources`."""
    stored = getattr(torch, _SIGNED.get(dtype) or _PARTS.get(dtype, dtype))
    wide = torch.float32 if stored.is_floating_point and stored.itemsize < 4 else stored
    # With the top bit flipped, unsigned integers compare as signed ones.
    flip = torch.iinfo(stored).min if dtype in _SIGNED and op in ("min", "max") else 0
    combine = _multiply_complex if dtype in _PARTS and op == "prod" else _COMBINE[op]

    def values(source: torch.Tensor) -> torch.Tensor:
        return source.view(stored) ^ flip if flip else source.view(stored).type(wide)

    total = values(sources[0])
    for source in sources[1:]:
        total = combine(total, values(source))
    if op == "avg":
        # torch would multiply by the reciprocal of a Python number.
        total = total / torch.full((1,), len(sources), dtype=wide, device=out.device)
    if dtype == "float8_e4m3fn":  # It has no infinity, and torch may saturate, hiding the overflow.
        total = total.masked_fill(total.abs() > _ROUNDS_TO_LARGEST_E4M3, torch.nan)
    out.view(stored).copy_(total ^ flip if flip else total)


def _multiply_complex(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Real and imaginary parts alternate. torch's own kernel would fuse some of the roundings."""
    product = torch.empty(a.shape, dtype=a.dtype, device=a.device)
    product[::2].copy_(a[::2] * b[::2] - a[1::2] * b[1::2])
    product[1::2].copy_(a[::2] * b[1::2] + a[1::2] * b[::2])
    return product
