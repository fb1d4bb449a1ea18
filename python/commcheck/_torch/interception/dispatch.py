"""The private APIs that the guard needs beside those of `kernels`."""

import contextlib
import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from commcheck._base import on_main_thread, stacks
from commcheck._torch.dynamo import untraced
from commcheck._torch.plain_calls import runs_backward

# Only a real call could show that, so this goes by a method that came in the same release.
GLOO_GATHERS_ANY_LAYOUT = hasattr(dist.ProcessGroup, "get_group_store")

_UNUSED_TAG = 0x7FFF_C0CC

_C: Any = torch._C
_queue_callback: Any = torch.autograd.Variable._execution_engine.queue_callback

backward_pass: Callable[[], int] = _C._current_graph_task_id  # this thread's, or -1
plain_wait = dist.Work.wait
plain_get_future = dist.Work.get_future
plain_is_completed = dist.Work.is_completed

_TORCH = os.path.dirname(torch.__file__)
# Python's way into the C++ code of torch that waits for collectives.
_WAITING_FILES = tuple(
    os.path.join(_TORCH, each) for each in ("distributed", "futures", "nn/parallel", "_ops.py")
)
_BACKEND_CALLS = re.compile(r"_?(all|barrier|broadcast|gather|recv|reduce|scatter|send)")
_coalescing: dict[int, list[Callable[[Any], None]]] = {}  # by the id of the group


def intercept_work(
    wait: Callable[..., bool], get_future: Callable[..., Any], is_completed: Callable[..., bool]
) -> None:
    work: Any = dist.Work
    work.wait, work.get_future = untraced(wait), untraced(get_future)
    work.is_completed = untraced(is_completed)


def intercept_waits_of_ddp(
    waiting: Callable[[], contextlib.AbstractContextManager[None]],
    explain: Callable[[RuntimeError], None],
) -> None:
    """DDP compares parameters and broadcasts buffers in C++, and waits there."""

    def explaining(function: Any) -> Any:
        @untraced
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                with waiting():
                    return function(*args, **kwargs)
            except RuntimeError as error:
                explain(error)
                raise

        return call

    for name in ("_broadcast_coalesced", "_verify_params_across_processes"):
        setattr(dist, name, explaining(getattr(dist, name)))


def intercept_backend_calls(note: Callable[[dist.ProcessGroup, str], None]) -> None:
    """`note` gets the group and the kind of device of each call that bypasses the dispatcher."""

    def noting(method: Any) -> Any:
        @untraced
        def call(backend: Any, *args: Any, **kwargs: Any) -> Any:
            if not sys._getframe(1).f_globals.get("__name__", "").startswith("commcheck."):
                for group in list(c10d._world.pg_map):
                    for device in group._device_types:
                        if group._get_backend(device) is backend:
                            note(group, device.type)
                            return method(backend, *args, **kwargs)
            return method(backend, *args, **kwargs)

        return call

    kind = _C._distributed_c10d.Backend
    for name, method in list(vars(kind).items()):
        if _BACKEND_CALLS.match(name) and not name.startswith("allocate"):
            setattr(kind, name, noting(method))


def follow_coalescing() -> None:
    kind: Any = dist.ProcessGroup
    start, end = kind._start_coalescing, kind._end_coalescing

    def start_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
        result = start(group, *args, **kwargs)
        _coalescing[id(group)] = []
        return result

    def end_coalescing(group: Any, *args: Any, **kwargs: Any) -> Any:
        steps = _coalescing.pop(id(group), ())
        work = end(group, *args, **kwargs)
        for step in steps:
            step(work)
        return work

    kind._start_coalescing, kind._end_coalescing = start_coalescing, end_coalescing


def is_coalescing(group: dist.ProcessGroup) -> bool:
    """If so, a call has not run when it returns."""
    return id(group) in _coalescing


def after_coalescing(group: dist.ProcessGroup, step: Callable[[Any], None]) -> None:
    """`step` gets the work of all the calls that are being coalesced, or None."""
    _coalescing.get(id(group), []).append(step)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def version_of(tensor: torch.Tensor) -> int:
    """It grows with each change in place. It is -1 for a tensor that keeps no count."""
    return -1 if tensor.is_inference() else tensor._version


def is_capturing() -> bool:
    """Whether this thread is recording a CUDA graph."""
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def may_wait_for_collective(innermost: FrameType) -> bool:
    return innermost.f_code.co_filename.startswith(_WAITING_FILES)


def waits_for_gpu(innermost: FrameType) -> bool:
    """Whether the frame cannot return before the device has finished all its collectives."""
    code = innermost.f_code
    return code in (torch.cuda.synchronize.__code__, c10d.destroy_process_group.__code__)


def source_of(work: dist.Work) -> int:
    """The group rank of the sender, once a receive from any source has finished."""
    return work._source_rank()


def break_connections(group: Any) -> None:
    """Ends every wait on a group: Gloo closes its connections when any receive expires."""
    backend = group._get_backend(torch.device("cpu"))
    with contextlib.suppress(RuntimeError):
        work = backend.recv_anysource([torch.empty(1, device="cpu")], _UNUSED_TAG)
        plain_wait(work, timedelta(milliseconds=1))


def runs_rpc() -> bool:
    """RPC's threads are invisible to Python until another rank gives them a function to run."""
    rpc = getattr(_C, "_distributed_rpc", None)
    return rpc is not None and bool(rpc._is_current_rpc_agent_set())


class NewGroup(NamedTuple):
    name: str
    ranks: Sequence[int]
    timeout: float | None
    on_gloo: bool  # at least for some devices


def intercept_new_groups(handler: Callable[[NewGroup, Callable[[], Any]], Any]) -> None:
    """`handler` gets a subgroup and the means to create it."""
    create = c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_guarded(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        ranks, timeout = given.get("global_ranks_in_group"), given.get("timeout")
        if not ranks or given.get("pg_tag") or str(given["backend"]) == "fake":
            return create(*args, **kwargs)
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else None
        backends = c10d.BackendConfig(given["backend"]).get_device_backend_map().values()
        new = NewGroup(str(given["group_name"]), ranks, seconds, "gloo" in backends)
        return handler(new, lambda: create(*args, **kwargs))

    c10d._new_process_group_helper = create_guarded


def has_ranks(group: dist.ProcessGroup) -> bool:
    """`init_process_group` announces the default group just before it notes its ranks."""
    return group in c10d._world.pg_group_ranks


def note_ranks(default: dist.ProcessGroup) -> None:
    """As `init_process_group` is about to, so that the group can be used before it returns."""
    if not has_ranks(default):
        c10d._default_pg_init_method = None  # it is still the last group's
        c10d._world.pg_group_ranks[default] = {rank: rank for rank in range(default.size())}


def intercept_start_up(
    meeting: Callable[[str, int, int], contextlib.AbstractContextManager[None]],
    connecting: Callable[[dist.Store, int, int], contextlib.AbstractContextManager[None]],
) -> None:
    """The two steps of `init_process_group` that wait for other ranks run in these contexts.

    They get the URL or the store, the rank and the number of ranks.
    """
    rendezvous, create = c10d.rendezvous, c10d._new_process_group_helper

    @functools.wraps(rendezvous)
    def rendezvous_in_context(url: str, rank: int = -1, world_size: int = -1, **kwargs: Any) -> Any:
        def results(plain: Iterator[Any]) -> Iterator[Any]:
            with meeting(url, rank, world_size):
                first = next(plain)
            yield first

        return results(rendezvous(url, rank, world_size, **kwargs))

    @functools.wraps(create)
    def create_in_context(*args: Any, **kwargs: Any) -> Any:
        if c10d._world.default_pg is not None or len(args) < 5 or str(args[3]) == "fake":
            return create(*args, **kwargs)
        size, rank, _, _, store = args[:5]
        with connecting(store, rank, size):
            return create(*args, **kwargs)

    c10d.rendezvous, c10d._new_process_group_helper = rendezvous_in_context, create_in_context


def wait_after_backward(work: dist.Work) -> None:
    """Waits before the backward pass that this thread is in returns, if it is in one."""
    if in_backward():
        _queue_callback(work.wait)


def around_end_of_backward(before: Callable[[], None], after: Callable[[], None]) -> None:
    """For a thread in a backward pass. DDP waits for its buckets in a callback between these."""

    def first() -> None:
        before()
        _queue_callback(after)

    _queue_callback(first)


def returns_work_to_python() -> bool:
    """Whether the call that this thread is making comes from a function such as `all_reduce`."""
    return _function_of_c10d() is not None


def caller_waits() -> bool:
    """Whether that function waits for the call. Before torch 2.8 it does not tell the operator."""
    if (frame := _function_of_c10d()) is None:
        return False
    variables = frame.f_locals
    return not variables.get("async_op", variables.get("async_ops", True))


def calling_frame() -> FrameType | None:
    """The innermost one that is not commcheck's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(stacks.PACKAGE):
        frame = frame.f_back
    return frame


def _function_of_c10d() -> FrameType | None:
    frame = calling_frame()
    return frame if frame and frame.f_code.co_filename == c10d.__file__ else None


def caller_of_backward() -> FrameType | None:
    """The frame that waits for this thread's backward pass. Each GPU's runs on its own thread."""
    if _C._current_graph_task_id() == -1 or on_main_thread():
        return None
    frame = stacks.main_frame()
    return frame if frame and runs_backward(frame.f_code) else None


class unobserved:
    """Keeps the guard's own tensor operations from the program's modes and from autograd."""

    def __enter__(self) -> None:
        self._guards = (_C._DisableTorchDispatch(), _C.DisableTorchFunction(), torch.no_grad())
        for each in self._guards:
            each.__enter__()

    def __exit__(self, *error: Any) -> None:
        for each in reversed(self._guards):
            each.__exit__(*error)
        del self._guards
