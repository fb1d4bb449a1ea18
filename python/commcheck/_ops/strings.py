"""The checked broadcast of a string."""

import os
from typing import Any

from commcheck._base import Timeout
from commcheck._comm import Call
from commcheck._ops.native import DECLINED, native
from commcheck._transport import broadcast_message

_EXACT = "surrogatepass"  # undecodable file names hold lone surrogates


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
    if (result := native.safe_broadcast_str(text, src, group, timeout, tag)) is not DECLINED:
        return result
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
