"""The guard checks every plain collective of a program. docs/guard.md describes it."""

from commcheck._guard.starting import guard

__all__ = ["guard"]
