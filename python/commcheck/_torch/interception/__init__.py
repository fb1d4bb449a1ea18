"""What the guard needs to see plain collectives. Unlike the rest of `_torch`, it imports torch."""

from commcheck._torch.interception import dispatch, kernels
from commcheck._torch.interception.dispatch import (
    NewGroup,
    after_coalescing,
    around_end_of_backward,
    backward_pass,
    break_connections,
    caller_of_backward,
    in_backward,
    is_capturing,
    is_coalescing,
    may_wait_for_collective,
    plain_get_future,
    plain_is_completed,
    plain_wait,
    returns_work_to_python,
    runs_rpc,
    source_of,
    unobserved,
    version_of,
    wait_after_backward,
    waits_for_gpu,
)
from commcheck._torch.interception.kernels import (
    CallPlan,
    Launch,
    follow_functional_waits,
    forget_routes,
)
from commcheck._torch.interception.operators import Dispatched
from commcheck._torch.interception.reductions import premultiplier

__all__ = [
    "CallPlan",
    "Dispatched",
    "Launch",
    "NewGroup",
    "after_coalescing",
    "around_end_of_backward",
    "backward_pass",
    "break_connections",
    "caller_of_backward",
    "dispatch",
    "follow_functional_waits",
    "forget_routes",
    "in_backward",
    "is_capturing",
    "is_coalescing",
    "kernels",
    "may_wait_for_collective",
    "plain_get_future",
    "plain_is_completed",
    "plain_wait",
    "premultiplier",
    "returns_work_to_python",
    "runs_rpc",
    "source_of",
    "unobserved",
    "version_of",
    "wait_after_backward",
    "waits_for_gpu",
]
