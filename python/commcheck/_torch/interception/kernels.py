"""The kernels through which the guard sees every collective.

A program repeats the same few calls, and Python is slow in the cold caches between them. So a
kernel has each call planned once, and then only looks its route up.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from commcheck._native.guard import Route, Signer
from commcheck._torch.dynamo import untraced
from commcheck._torch.interception import reductions
from commcheck._torch.interception.dispatch import caller_of_backward, caller_waits, is_capturing
from commcheck._torch.interception.operators import OPERATORS, Dispatched, Reader
from commcheck._torch.interception.registration import (
    BELOW_GUARD,
    number_of,
    redispatcher,
    register,
    register_functional,
)

Launch = Callable[[], dist.Work | None]
# By signature: what to call with the arguments.
_Routes = dict[object, Any]


class CallPlan(NamedTuple):
    route: Route
    repeatable: bool  # for calls from the same place with like arguments
    # Such calls may carry different things. Then each label has a route, and this finds the label.
    labeller: Callable[[Any], object] | None = None
    label: object = None
    watch: Callable[[Dispatched, dist.Work], None] | None = None  # told of each launch
    around: Callable[[Dispatched, Callable[[], Any]], Any] | None = None  # runs the route


class _ByLabel(NamedTuple):
    labeller: Callable[[Any], object]


class Handlers(NamedTuple):
    plan: Callable[[Dispatched], CallPlan | None]  # None lets a collective pass unchecked
    pass_message: Callable[[Dispatched, Launch], None]
    is_users: Mapping[str, bool]  # by file: the place of a call ends just above the first


_C: Any = torch._C
_SCHEMAS_HAVE_ASYNC_OP = "async_op" in str(torch.ops.c10d.allreduce_.default._schema)
_MOST_ROUTES = 2048

_library = torch.library.Library("c10d", "IMPL")  # the kernels live as long as this
_routes: _Routes = {}


def forget_routes() -> None:
    """A plan that another thread is making goes into the old table, and so is forgotten too."""
    global _routes
    _routes = {}


def intercept_collectives(handlers: Handlers) -> list[str]:
    """Returns the names of the operators that stay unchecked, because they are not as expected."""
    unchecked = []
    sign = Signer(handlers.is_users, torch.Tensor, torch.ScriptObject, caller_of_backward).sign
    reductions.overhear()
    for qualified in sorted(_C._dispatch_get_all_op_names()):
        namespace, _, name = qualified.partition("::")
        if namespace != "c10d":
            continue
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.c10d, packet), overload or "default")
        if "ProcessGroup" not in str(op._schema):
            continue
        try:
            reader, redispatch = Reader(op._schema, OPERATORS[name]), redispatcher(op)
            if reader.call in ("send", "recv"):
                kernel = _message_kernel(reader, redispatch, handlers)
            else:
                kernel = _collective_kernel(reader, redispatch, handlers, sign)
                if not _SCHEMAS_HAVE_ASYNC_OP:
                    reader = Reader(op._schema, OPERATORS[name], synchronous=True)
                    kernel = _by_caller(
                        kernel, _collective_kernel(reader, redispatch, handlers, sign)
                    )
            register(_library, name, kernel)
        except (KeyError, RuntimeError):
            unchecked.append(qualified)
    return unchecked


def _learn(
    routes: _Routes,
    key: bytes | None,
    plan: CallPlan | None,
    launch: Callable[..., Any],
    keyset: Any,
    read: Callable[[tuple[Any, ...]], Dispatched],
) -> Callable[..., Any]:
    if plan is None:
        return functools.partial(launch, keyset)
    run = functools.partial(plan.route.run, dist.Work.unbox, launch, keyset)
    if plan.around:
        run = functools.partial(_run_within, run, plan.around, read)
    if plan.watch:
        run = functools.partial(_run_watched, run, plan.watch, read)
    if plan.repeatable and key:
        if len(routes) >= _MOST_ROUTES:
            routes.clear()
        if plan.labeller:
            routes[key] = _ByLabel(plan.labeller)
        routes[(key, plan.label) if plan.labeller else key] = run
    return run


def _run_within(run: Any, around: Any, read: Any, *given: Any) -> Any:
    return around(read(given), functools.partial(run, *given))


def _run_watched(run: Any, watch: Any, read: Any, *given: Any) -> Any:
    result = run(*given)
    boxed = result[-1] if type(result) is tuple else result
    if boxed is not None and (work := dist.Work.unbox(boxed)) is not None:
        watch(read(given), work)
    return result


def _collective_kernel(
    reader: Reader,
    redispatch: Callable[..., Any],
    handlers: Handlers,
    sign: Callable[..., bytes | None],
) -> Callable[..., Any]:
    unbox_group, identity = dist.ProcessGroup.unbox, id(reader)
    group_at, reduction_at = reader.group, reader.reduction
    method_of = _C.ScriptObject._get_method

    def read(given: tuple[Any, ...]) -> Dispatched:
        return reader.read(given, unbox_group(given[group_at]), None)

    @untraced
    def kernel(keyset: Any, *given: Any) -> Any:
        group = unbox_group(given[group_at])
        if reduction_at is None:
            reduction = None
        elif reductions.ARE_READABLE:
            reduction = method_of(given[reduction_at], "op")()
        else:
            reduction = reductions.overheard()
        # The key set tells the tensors' kind of device and of layout.
        routes, key = _routes, sign(identity, id(group), reduction, number_of(keyset), given)
        if type(run := routes.get(key)) is _ByLabel:
            run = routes.get((key, run.labeller(reader.first_tensor(given))))
        if run is None or is_capturing():
            plan = handlers.plan(reader.read(given, group, reduction))
            run = _learn(routes, key, plan, redispatch, keyset & BELOW_GUARD, read)
        return run(*given)

    return kernel


def _by_caller(*kernels: Callable[..., Any]) -> Callable[..., Any]:
    """Of the kernels for an asynchronous and a synchronous call."""

    @untraced
    def kernel(*given: Any) -> Any:
        return kernels[caller_waits()](*given)

    return kernel


def _message_kernel(
    reader: Reader, redispatch: Callable[..., Any], handlers: Handlers
) -> Callable[..., Any]:
    @untraced
    def kernel(keyset: Any, *given: Any) -> Any:
        boxed = None

        def launch() -> dist.Work | None:
            nonlocal boxed
            boxed = redispatch(keyset & BELOW_GUARD, *given)
            return None if boxed is None else dist.Work.unbox(boxed)

        group = dist.ProcessGroup.unbox(given[reader.group])
        handlers.pass_message(reader.read(given, group, None), launch)
        return boxed

    return kernel


@functools.cache
def follow_functional_waits(around: Callable[[torch.Tensor, Callable[[], Any]], Any]) -> None:
    """`around` gets each tensor that a functional collective waits for, and that wait."""
    redispatch = redispatcher(torch.ops._c10d_functional.wait_tensor.default)

    @untraced
    def kernel(keyset: Any, tensor: torch.Tensor) -> Any:
        return around(tensor, functools.partial(redispatch, keyset & BELOW_GUARD, tensor))

    register_functional("wait_tensor", kernel)
