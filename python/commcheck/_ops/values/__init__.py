"""Compares values between ranks by their digests."""

from commcheck._ops.values.difference import first_difference
from commcheck._ops.values.digests import Digester
from commcheck._ops.values.shards import compare_shards

__all__ = ["Digester", "compare_shards", "first_difference"]
