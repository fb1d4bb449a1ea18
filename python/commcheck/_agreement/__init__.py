"""Ranks agree on each call outside the backend. docs/architecture.md describes the protocol."""

from commcheck._agreement.call import Call, TransferFailed
from commcheck._agreement.express import express_broadcast
from commcheck._agreement.record import ENCLOSED, EVERYBODY, MAX_PAYLOAD, NOBODY, TOTAL
from commcheck._agreement.routes import describe_route, hosts_of
from commcheck._agreement.verdict import odd_ones_out, total
from commcheck._agreement.watching import watch
from commcheck._agreement.workers import Job, Task
from commcheck._agreement.world import own_call

__all__ = [
    "ENCLOSED",
    "EVERYBODY",
    "MAX_PAYLOAD",
    "NOBODY",
    "TOTAL",
    "Call",
    "Job",
    "Task",
    "TransferFailed",
    "describe_route",
    "express_broadcast",
    "hosts_of",
    "odd_ones_out",
    "own_call",
    "total",
    "watch",
]
