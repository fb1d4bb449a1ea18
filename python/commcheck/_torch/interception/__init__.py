"""What the guard needs to see plain collectives. Unlike the rest of `_torch`, it imports torch."""

from commcheck._torch.interception import dispatch, kernels
from commcheck._torch.interception.dispatch import (
    NewGroup,
    break_connections,
    caller_of_backward,
    is_capturing,
    is_coalescing,
    may_wait_for_collective,
    plain_get_future,
    plain_is_completed,
    plain_wait,
    runs_rpc,
    source_of,
    unobserved,
    wait_after_backward,
    waits_for_gpu,
    without_prefixes,
)
from commcheck._torch.interception.kernels import CallPlan, Launch, forget_routes
from commcheck._torch.interception.operators import Dispatched

__all__ = [
    "CallPlan",
    "Dispatched",
    "Launch",
    "NewGroup",
    "break_connections",
    "caller_of_backward",
    "dispatch",
    "forget_routes",
    "is_capturing",
    "is_coalescing",
    "kernels",
    "may_wait_for_collective",
    "plain_get_future",
    "plain_is_completed",
    "plain_wait",
    "runs_rpc",
    "source_of",
    "unobserved",
    "wait_after_backward",
    "waits_for_gpu",
    "without_prefixes",
]
