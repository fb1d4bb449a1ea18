"""The calls of csrc/calls/, and all that they need of Python.

A public function tries its native call first. That returns DECLINED, with nothing posted, unless
the group's rounds are in shared memory or on links, and the arguments are plain.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from commcheck._base import hooks, settings, stacks
from commcheck._buffers import array_of, host_array
from commcheck._comm import Call, Communicator, ResumedCall, communicator_of, sign_step
from commcheck._native import calls as native
from commcheck._ops.arrays import broadcast, gather
from commcheck._ops.folding import Reduction, declare_lost, name_of_op
from commcheck._ops.pickling.collectives import broadcast_object, gather_objects
from commcheck._ops.pickling.pickler import load
from commcheck._protocol import as_tag, sign_call
from commcheck._rounds import LinkRounds, SharedMemoryRounds
from commcheck._transport import (
    Move,
    Plan,
    broadcast_message,
    confirm,
    move_on_host,
    move_on_links,
    native_route,
    plan_broadcast,
    plan_gather,
)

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
    name: str, comm: Communicator, root: int, tag: Any, value: Any, op: str | None
) -> tuple[bytes, str, int, Callable[[], Any] | None] | None:
    """The signature, and of an array its dtype, its item size and what makes another."""
    rank = None if root < 0 else comm.ranks[root]
    tag = None if tag is None else as_tag(tag)
    op = None if op is None else name_of_op(op)
    if value is None:
        return sign_call(name, rank, tag, None, None, False), "", 0, None
    array = host_array(value)
    if not isinstance(value, np.ndarray):
        empty = partial(sys.modules["torch"].empty, array.shape, dtype=value.dtype, device="cpu")
    elif value.dtype.names is None:
        empty = partial(np.empty, array.shape, value.dtype)
    else:
        return None  # there may be gaps between the fields
    signature = sign_call(name, rank, tag, array.dtype, array.shape, False, None, op)
    return signature, array.dtype, array.itemsize, empty


def _fail(call: ResumedCall, error: BaseException, overwritten: bool, midway: bool) -> None:
    call.midway |= midway or call.comm.rounds.posted is not None
    try:
        call.__exit__(type(error), error, None)
    except BaseException as verdict:
        error = verdict
        raise
    finally:
        if overwritten or call.overwritten:
            declare_lost(call, error)
        del error  # a cycle would pin the frames


def _reduce_by_plans(call: ResumedCall, value: Any, op: str) -> None:
    reduction = Reduction(call, op)
    try:
        reduction.all_reduce_agreed(host_array(value))()
    finally:
        call.overwritten = reduction.overwritten


def _broadcast_array(call: Call, root: int, value: Any) -> None:
    array = array_of(value)
    if (received := broadcast(call, root, array)) is not None:
        array.commit(received)


def _gather_arrays(call: Call, root: int, value: Any) -> list[Any] | None:
    return gather(call, None if root < 0 else root, host_array(value), False) or None


def _plan(comm: Communicator, collective: str, root: int, size: int) -> Plan:
    if collective == "broadcast":
        return plan_broadcast(comm.size, root, size)
    return plan_gather(comm.group_rank, None if root < 0 else root, (size,) * comm.size)


def _explain_damage(
    call: Call, collective: str, root: int, size: int, digests: list[list[int]]
) -> None:
    plan = _plan(call.comm, collective, root, size)
    confirm(call, plan, dict(zip(plan.moves, digests, strict=True)), "")


def _explain_damaged_stages(
    call: Call, size: int, digests: dict[tuple[int, int], list[int]]
) -> None:
    """`digests` are by sender and receiver, and cover chunks of the whole array."""
    moves = {Move(s, range(r, r + 1), range(size)): row for (s, r), row in digests.items()}
    plan = Plan(list(moves), "all_to_all", None, call.comm.size, size, sliced=True)
    confirm(call, plan, moves, "These bytes are of the input or of the result.")


native.use_helpers(
    SimpleNamespace(
        DECLINED=DECLINED,
        LinkRounds=LinkRounds,
        ResumedCall=ResumedCall,
        SharedMemoryRounds=SharedMemoryRounds,
        before_call=hooks.before_call,
        broadcast_array=_broadcast_array,
        broadcast_message=broadcast_message,
        broadcast_object=broadcast_object,
        communicator_of=communicator_of,
        describe=_describe,
        explain_damage=_explain_damage,
        explain_damaged_stages=_explain_damaged_stages,
        fail=_fail,
        gather_arrays=_gather_arrays,
        gather_objects=gather_objects,
        load=load,
        meet=lambda call, *record: call.meet(*record),
        move_on_host=move_on_host,
        move_on_links=move_on_links,
        name_of_op=name_of_op,
        reduce_by_plans=_reduce_by_plans,
        route=lambda comm, *call: native_route(comm, _plan(comm, *call)),
        settings=settings,
        sign_step=sign_step,
        stacks=stacks,
    )
)
