"""Moves payloads between ranks that have agreed on a call, and confirms that they arrived."""

from commcheck._transport.confirmation import confirm
from commcheck._transport.gloo import GlooTransport, messages_of
from commcheck._transport.interface import Digests
from commcheck._transport.links import LinkTransport, move_on_links
from commcheck._transport.messages import Message, broadcast_message, gather_messages
from commcheck._transport.native_route import native_route
from commcheck._transport.plan import (
    Move,
    Plan,
    plan_all_to_all,
    plan_broadcast,
    plan_gather,
    plan_scatter,
)
from commcheck._transport.shared_memory import SharedMemoryTransport, move_on_host
from commcheck._transport.transfer import Buffers, record_room, run_locally, transfer

__all__ = [
    "Buffers",
    "Digests",
    "GlooTransport",
    "LinkTransport",
    "Message",
    "Move",
    "Plan",
    "SharedMemoryTransport",
    "broadcast_message",
    "confirm",
    "gather_messages",
    "messages_of",
    "move_on_host",
    "move_on_links",
    "native_route",
    "plan_all_to_all",
    "plan_broadcast",
    "plan_gather",
    "plan_scatter",
    "record_room",
    "run_locally",
    "transfer",
]
