"""Calls that keep ranks in the same state: `assert_same` and `run_once`."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

from commcheck._base import Timeout
from commcheck._comm import Call, KeepaliveCall
from commcheck._ops.pickling.collectives import broadcast_object
from commcheck._ops.values import Digester, compare_shards, first_difference
from commcheck._protocol import EVERYBODY, odd_ones_out

T = TypeVar("T")


def assert_same(
    value: Any, *, group: Any = None, timeout: Timeout = None, tag: str | int | None = None
) -> None:
    """Raises MismatchError on every rank unless all have an equal `value`.

    Only digests travel, and small values that differ. What cannot be compared raises RankError.
    The parts of DTensors and FSDP models are compared between the ranks that hold the same part.
    """
    with Call("assert_same", group, timeout, tag) as call:
        digester = Digester(strict=True)
        own = _note(digester.digest(value), 16) + _note(str(digester.dict_kinds), 4)
        notes = call.agree(None, None, None, own, EVERYBODY)
        if len({note[16:] for note in notes}) > 1:
            # One rank has an OrderedDict, say, where another has a dict, which it can equal.
            digester = Digester(strict=False)
            notes = call.step("items", _note(digester.digest(value), 16), EVERYBODY)
        if odd := odd_ones_out(dict(zip(call.comm.ranks, notes, strict=True))):
            call.fail(first_difference(call, digester, value, odd))
        if digester.layouts and (error := compare_shards(call, digester, value)):
            call.fail(error)


def run_once(
    fn: Callable[[], T],
    src: int | None = None,
    *,
    group: Any = None,
    timeout: Timeout = None,
    tag: str | int | None = None,
) -> T:
    """Calls `fn()` on global rank `src` alone, and returns its result on every rank.

    If it raises, every rank raises RankError with its traceback. Without a `timeout`, the others
    wait for as long as `src` is alive.
    """
    call = KeepaliveCall("run_once", group, timeout, tag)
    with call:
        root = call.group_rank_of(src, "src")
        working = root == call.comm.group_rank
        if working and not callable(fn):
            raise TypeError(f"fn must be a function on src, not {type(fn).__name__}")
        call.agree(root)
        result: T = broadcast_object(call, root, call.run_on(root, fn))
    return result


def _note(text: str, size: int) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=size).digest()
