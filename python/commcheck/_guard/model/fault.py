"""A verdict on one call, as the ranks pass it to each other."""

from typing import Any, NamedTuple

from commcheck._base import CommCheckError
from commcheck._protocol import Verdict, unpack_verdict


class GroupFault(NamedTuple):
    verdict: Verdict
    sequence: str
    number: int
    usable: bool  # every rank is holding the call, so all can skip it

    def error(self) -> CommCheckError:
        error = self.verdict.error()
        error.group_usable = self.usable
        return error

    def pack(self) -> list[Any]:
        return [self.verdict.pack(), *self[1:]]


def unpack_fault(packed: Any) -> GroupFault | None:
    verdict = unpack_verdict(packed[0]) if packed else None
    return verdict and GroupFault(verdict, *packed[1:])
