"""The checked barrier."""

from typing import Any

from commcheck._base import Timeout
from commcheck._comm import Call
from commcheck._ops.native import DECLINED, native


def safe_barrier(
    *, group: Any = None, timeout: Timeout = None, tag: str | int | None = None
) -> None:
    """Returns once every rank of the group has called it. It waits for no GPU work."""
    if native.safe_barrier(group, timeout, tag) is DECLINED:
        with Call("safe_barrier", group, timeout, tag) as call:
            call.agree()
