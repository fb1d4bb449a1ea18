"""Ranks agree on each call outside the backend. docs/architecture.md describes the protocol."""

from commcheck._comm.call import (
    Call,
    ResumedCall,
    TransferFailed,
    own_call,
    sign_step,
    usual_timeout,
    usual_warn_after,
)
from commcheck._comm.communicator import Communicator
from commcheck._comm.keepalive_call import KeepaliveCall
from commcheck._comm.registry import communicator_of, communicators, current_registry
from commcheck._comm.routes import describe_route, hosts_of
from commcheck._comm.watching import watch

__all__ = [
    "Call",
    "Communicator",
    "KeepaliveCall",
    "ResumedCall",
    "TransferFailed",
    "communicator_of",
    "communicators",
    "current_registry",
    "describe_route",
    "hosts_of",
    "own_call",
    "sign_step",
    "usual_timeout",
    "usual_warn_after",
    "watch",
]
