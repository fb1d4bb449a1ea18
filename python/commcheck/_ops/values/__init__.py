"""Compares values between ranks by their digests."""

from commcheck._ops.values.difference import first_difference
from commcheck._ops.values.digests import Digester

__all__ = ["Digester", "first_difference"]
