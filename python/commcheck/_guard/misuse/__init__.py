"""Mistakes that one rank makes alone, and that no other rank could notice."""

from commcheck._guard.misuse.forks import ForkedCalls
from commcheck._guard.misuse.overlaps import check_overlaps
from commcheck._guard.misuse.unfinished import UnfinishedCalls

__all__ = ["ForkedCalls", "UnfinishedCalls", "check_overlaps"]
