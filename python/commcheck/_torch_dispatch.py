"""The guard's adapter to torch: the private APIs that it needs beside those of `_torch_kernels`.

Unlike `_torch`, these import torch, so they are imported only once the guard starts.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

F = TypeVar("F", bound=Callable[..., Any])

VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

_UNUSED_TAG = 0x7FFF_C0CC

_C: Any = torch._C
_queue_callback: Any = torch.autograd.Variable._execution_engine.queue_callback

plain_wait = dist.Work.wait
plain_get_future = dist.Work.get_future


def untraced(function: F) -> F:
    """Like `torch.compiler.disable`, which takes seconds to import and microseconds a call."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    vars(function)["_torchdynamo_disable"] = True
    return function


def intercept_work(wait: Callable[..., bool], get_future: Callable[..., Any]) -> None:
    work: Any = dist.Work
    work.wait, work.get_future = untraced(wait), untraced(get_future)


def source_of(work: dist.Work) -> int:
    """The place of the sender, once a receive from any source has finished."""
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


def after_default_group_changes(action: Callable[[], None]) -> None:
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_act(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        action()

    c10d._update_default_pg = update_and_act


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


def when_loss_is_scaled(action: Callable[[], None]) -> None:
    def announcing(method: Any) -> Any:
        @functools.wraps(method)
        def announce(*args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        return announce

    scaler = torch.amp.GradScaler
    for name in ("_lazy_init_scale_growth_tracker", "_check_scale_growth_tracker"):
        if hasattr(scaler, name):
            setattr(scaler, name, announcing(getattr(scaler, name)))


def wait_after_backward(work: dist.Work) -> None:
    """Waits before the backward pass that this thread is in returns, if it is in one."""
    if _C._current_graph_task_id() != -1:
        _queue_callback(work.wait)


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
