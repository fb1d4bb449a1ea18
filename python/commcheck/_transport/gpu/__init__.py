"""Transfers that involve a GPU. docs/gpu.md describes them. CPU calls do not import this."""

from commcheck._transport.gpu.arrays import transfer_arrays
from commcheck._transport.gpu.exchange import COLLECTIVE_HINT
from commcheck._transport.gpu.staging import move_staged

__all__ = ["COLLECTIVE_HINT", "move_staged", "transfer_arrays"]
