"""Moves payloads between ranks that have agreed on a call, and confirms that they arrived."""

from commcheck._transport.messages import Message, broadcast_message, gather_messages
from commcheck._transport.plan import Move, Plan, plan_broadcast, plan_gather
from commcheck._transport.transfer import Buffers, transfer

__all__ = [
    "Buffers",
    "Message",
    "Move",
    "Plan",
    "broadcast_message",
    "gather_messages",
    "plan_broadcast",
    "plan_gather",
    "transfer",
]
