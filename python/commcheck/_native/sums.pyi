"""The pass of the guard's data mode. csrc/sums/*.h document each function."""

from collections.abc import Sequence

def summarize(
    scheme: tuple[int, int, int], spans: Sequence[tuple[int, int, int]], lanes: int = 16
) -> bytes: ...
def terms(
    scheme: tuple[int, int, int],
    inputs: bytes,
    results: bytes,
    ranks: int,
    factor: float,
    shared: bool,
    subtracts: bool,
    /,
) -> tuple[int, int, int, bytes, bytes, bytes, float]: ...
def nonfinite(summaries: bytes, /) -> tuple[int, bool] | None: ...
def chunk_size(count: int, /) -> int: ...
