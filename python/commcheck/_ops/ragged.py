"""The first round of a gather whose first dimensions may differ."""

from commcheck._comm import EVERYBODY, Call


def agree_on_rows(
    call: Call, root: int | None, dtype: str, shape: tuple[int, ...], device: str | None = None
) -> list[tuple[int, ...]]:
    """Every rank's shape."""
    if not shape:
        raise ValueError("ragged=True needs a tensor with at least one dimension")
    rows, *rest = shape
    counts = call.agree(root, dtype, ("*", *rest), b"%d" % rows, EVERYBODY, device)
    return [(int(count), *rest) for count in counts]
