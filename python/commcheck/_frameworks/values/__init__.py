"""Compares values between ranks by their digests."""

from commcheck._frameworks.values.difference import first_difference
from commcheck._frameworks.values.digests import Digester

__all__ = ["Digester", "first_difference"]
