"""Ranks agree on each call outside the backend. docs/architecture.md describes the protocol."""

from commcheck._comm.call import Call, TransferFailed, own_call
from commcheck._comm.routes import describe_route, hosts_of
from commcheck._comm.small_broadcast import small_broadcast
from commcheck._comm.watch import watch
from commcheck._protocol.mismatch import odd_ones_out
from commcheck._protocol.record import ENCLOSED, EVERYBODY, MAX_PAYLOAD, NOBODY, TOTAL
from commcheck._protocol.verdict import total

__all__ = [
    "ENCLOSED",
    "EVERYBODY",
    "MAX_PAYLOAD",
    "NOBODY",
    "TOTAL",
    "Call",
    "TransferFailed",
    "describe_route",
    "hosts_of",
    "odd_ones_out",
    "own_call",
    "small_broadcast",
    "total",
    "watch",
]
