"""Ranks agree on each call outside the backend. docs/architecture.md describes the protocol."""

from commcheck._comm.call import Call, TransferFailed, own_call, usual_timeout, usual_warn_after
from commcheck._comm.communicator import Communicator
from commcheck._comm.keepalive_call import KeepaliveCall
from commcheck._comm.registry import communicators, current_registry
from commcheck._comm.routes import describe_route, hosts_of
from commcheck._comm.small_broadcast import small_broadcast
from commcheck._comm.watching import watch

__all__ = [
    "Call",
    "Communicator",
    "KeepaliveCall",
    "TransferFailed",
    "communicators",
    "current_registry",
    "describe_route",
    "hosts_of",
    "own_call",
    "small_broadcast",
    "usual_timeout",
    "usual_warn_after",
    "watch",
]
