"""The checked broadcast of a string."""

import os
from typing import Any

from commcheck._base import Timeout
from commcheck._comm import Call, small_broadcast
from commcheck._protocol import ENCLOSED, MAX_PAYLOAD
from commcheck._transport import broadcast_message

_EXACT = "surrogatepass"  # undecodable file names hold lone surrogates
_SURELY_FITS = MAX_PAYLOAD // 4  # characters


def safe_broadcast_str(
    text: "str | os.PathLike[Any] | None",
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> str:
    """Returns the `text` of global rank `src` on every rank, exactly. Other ranks' is ignored.

    `src` defaults to the group's first rank. A path comes back as a string.
    """
    short = type(text) is str and len(text) <= _SURELY_FITS
    note = ENCLOSED + text.encode("utf-8", _EXACT) if short else b""  # type: ignore[union-attr]
    answer = small_broadcast("safe_broadcast_str", note, src, group, timeout, tag)
    if answer is not None:
        return answer.decode("utf-8", _EXACT)
    with Call("safe_broadcast_str", group, timeout, tag) as call:
        root = call.group_rank_of(src, "src")
        message = (_encode(text),) if root == call.comm.group_rank else None
        (data,) = broadcast_message(call, root, message)
    return str(data, "utf-8", _EXACT)


def _encode(text: object) -> bytes:
    if not isinstance(text, str):
        if not isinstance(text, os.PathLike):
            raise TypeError(f"text must be a str or a path on src, not {type(text).__name__}")
        text = os.fsdecode(text)
    return str.encode(text, "utf-8", _EXACT)
