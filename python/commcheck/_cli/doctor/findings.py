"""A finding, and the wording that checks share."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from commcheck._base import name_ranks, name_some
from commcheck._cli.doctor.facts import Facts

Severity = Literal["failure", "warning", "note"]
FAILURE: Severity = "failure"
WARNING: Severity = "warning"
NOTE: Severity = "note"


@dataclass(frozen=True)
class DoctorFinding:
    check: str
    """A stable name, listed in docs/doctor.md."""
    severity: Severity
    message: str
    fix: str
    evidence: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()

    def at(self, members: Iterable[Facts]) -> "DoctorFinding":
        members = list(members)
        ranks = tuple(sorted({member["rank"] for member in members}))
        return replace(self, ranks=ranks, hosts=_hosts(members))


def name_members(members: list[Facts]) -> str:
    return f"{name_ranks(member['rank'] for member in members)} on {some(_hosts(members))}"


def some(names: Iterable[str], limit: int = 8) -> str:
    return name_some(names, limit)


def _hosts(members: list[Facts]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(member["host"] for member in members))
