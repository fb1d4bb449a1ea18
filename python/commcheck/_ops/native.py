"""The calls of csrc/calls/, and all that they need of Python.

A public function tries its native call first. That returns DECLINED, with nothing posted, unless
the group is on one host and the arguments are plain.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from commcheck._base import hooks, settings, stacks
from commcheck._buffers import host_array
from commcheck._comm import Call, Communicator, ResumedCall, communicator_of, sign_step
from commcheck._native import calls as native
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects
from commcheck._ops.pickling.pickler import load
from commcheck._protocol import EVERYBODY, MAX_PAYLOAD, as_tag, sign_call
from commcheck._rounds import SharedMemoryRounds
from commcheck._transport import confirm, plan_broadcast, plan_gather

__all__ = ["DECLINED", "native", "ordinary_calls"]

DECLINED: Final = object()


@contextmanager
def ordinary_calls() -> Iterator[None]:
    """Native calls decline on this rank, as they do whenever a hook wants to see each call."""

    def hook(name: str, group: object) -> None:
        pass

    hooks.before_call.append(hook)
    try:
        yield
    finally:
        hooks.before_call.remove(hook)


def _describe(
    name: str, comm: Communicator, root: int, tag: Any, value: Any
) -> tuple[bytes, int, bool, Callable[[], Any] | None] | None:
    """The signature, the item size, whether items are complex, and what makes such an array."""
    rank = None if root < 0 else comm.ranks[root]
    tag = None if tag is None else as_tag(tag)
    if value is None:
        return sign_call(name, rank, tag, None, None, False, None), 0, False, None
    array = host_array(value)
    signature = sign_call(name, rank, tag, array.dtype, array.shape, False, None)
    if not isinstance(value, np.ndarray):
        torch = sys.modules["torch"]
        empty = functools.partial(torch.empty, array.shape, dtype=value.dtype, device="cpu")
        return signature, array.itemsize, value.dtype.is_complex, empty
    if value.dtype.names is not None:  # there may be gaps between the fields
        return None
    return signature, array.itemsize, False, functools.partial(np.empty, array.shape, value.dtype)


def _await_round(call: Call, signature: bytes) -> Sequence[bytes]:
    return call.meet(signature, b"", EVERYBODY)


def _explain_damage(
    call: Call, collective: str, root: int, size: int, digests: list[list[int]]
) -> None:
    comm = call.comm
    if collective == "broadcast":
        plan = plan_broadcast(comm.size, root, size)
    else:
        plan = plan_gather(comm.group_rank, None if root < 0 else root, (size,) * comm.size)
    confirm(call, plan, dict(zip(plan.moves, digests, strict=True)), "")


native.use_helpers(
    SimpleNamespace(
        DECLINED=DECLINED,
        MAX_PAYLOAD=MAX_PAYLOAD,
        ResumedCall=ResumedCall,
        SharedMemoryRounds=SharedMemoryRounds,
        await_round=_await_round,
        before_call=hooks.before_call,
        broadcast_object=broadcast_object,
        communicator_of=communicator_of,
        describe=_describe,
        explain_damage=_explain_damage,
        gather_objects=gather_objects,
        load=load,
        settings=settings,
        sign_step=sign_step,
        stacks=stacks,
    )
)
