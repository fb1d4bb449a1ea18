"""Moves payloads between ranks that have agreed on a call, and confirms that they arrived."""

from commcheck._transport.messages import Message, broadcast_message, gather_messages
from commcheck._transport.plan import Pattern, Plan
from commcheck._transport.transfer import record_room, transfer

__all__ = [
    "Message",
    "Pattern",
    "Plan",
    "broadcast_message",
    "gather_messages",
    "record_room",
    "transfer",
]
