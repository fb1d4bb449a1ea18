"""Turns what the ranks did into results, or into one error that a person can read."""

from __future__ import annotations

import linecache
import os
import pickle
import re
import signal
import sys
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from commcheck.testing._job import RankProcess, RunReport


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a rank that was meant to die. `how` says what became of it."""

    how: str


class RanksFailed(AssertionError):
    """A rank raised or died. `errors` maps ranks to their exceptions, the earliest first."""

    def __init__(self, message: str, errors: dict[int, BaseException] | None = None) -> None:
        super().__init__(message)
        self.errors = errors or {}


class RanksHung(RanksFailed):
    """The ranks had not ended when the time-out expired."""


def skip(reason: str) -> NoReturn:
    __tracebackhide__ = True
    if pytest := sys.modules.get("pytest"):
        pytest.skip(reason)
    from unittest import SkipTest

    raise SkipTest(reason)


def conclude(report: RunReport, failed: list[int]) -> list[Any]:
    """Return the results, or raise what the `failed` ranks call for."""
    __tracebackhide__ = True
    states = report.ranks
    if report.hung_after is not None:
        headline = f"the ranks had not ended after {report.hung_after:g} s"
        raise RanksHung(_message(headline, states, []))
    if not failed:
        return [pickle.loads(s.outcome.pickled) if s.outcome else Lost(_fate(s)) for s in states]
    # A death comes first, since the others' errors are likely to follow from it.
    failed = sorted(failed, key=lambda rank: getattr(states[rank].outcome, "time", 0))
    excuses = {
        rank: outcome
        for rank in failed
        if (outcome := states[rank].outcome) and outcome.kind in ("skipped", "xfailed")
    }
    if culprits := [rank for rank in failed if rank not in excuses]:
        headline = f"rank {culprits[0]} {_fate(states[culprits[0]])}"
        errors = {rank: error for rank in culprits if (error := _error(states[rank])) is not None}
        raise RanksFailed(_message(headline, states, culprits), errors)
    excuse = excuses[failed[0]]
    if excuse.kind == "xfailed":
        import pytest

        pytest.xfail(excuse.summary)
    skip(excuse.summary)


def _error(state: RankProcess) -> BaseException | None:
    if state.outcome is None or state.outcome.kind != "raised":
        return None
    try:
        error: BaseException = pickle.loads(state.outcome.pickled)
    except Exception:
        return RuntimeError(state.outcome.summary)
    return error


def _fate(state: RankProcess) -> str:
    outcome, code = state.outcome, state.exit_code
    if outcome and outcome.kind != "returned":
        return f"{outcome.kind} {outcome.summary}"
    if code is None:
        fate = "was stopped by a signal" if state.stopped else "was still running"
    elif code < 0:
        names = {number.value: number.name for number in signal.Signals}
        fate = f"was killed by {names.get(-code, f'signal {-code}')}"
    else:
        fate = f"exited with status {code}"
    if outcome is None:
        return fate
    return f"returned, then {fate}" if code or state.stack else "returned"


def _message(headline: str, states: list[RankProcess], first: list[int]) -> str:
    alike: dict[tuple[str, str], list[int]] = {}
    for rank in dict.fromkeys([*first, *range(len(states))]):
        state = states[rank]
        detail = (state.outcome and state.outcome.traceback) or _readable(state.stack)
        alike.setdefault((_fate(state), detail), []).append(rank)
    sections = [headline]
    for (fate, detail), ranks in alike.items():
        who = ", ".join(f"rank {rank}" for rank in sorted(ranks))
        sections.append(f"{who} {fate}\n{textwrap.indent(detail, '  ')}".rstrip())
    return "\n\n".join(sections)


def _readable(dump: str) -> str:
    """Rewrite faulthandler's dump like a traceback: with source lines, and without our frames."""
    lines = []
    for index, thread in enumerate(reversed(dump.split("(most recent call first):")[1:])):
        lines.append("Another thread:" if index else "Stack (most recent call last):")
        for file, line, function in reversed(
            re.findall(r'File "(.*)", line (\d+) in (.*)', thread)
        ):
            # faulthandler escapes all but ASCII.
            file = re.sub(r"\\(x..|u.{4})", lambda match: chr(int(match[1][1:], 16)), file)
            if os.path.dirname(file) == os.path.dirname(__file__) or (file, line) == (
                "<string>",
                "1",
            ):
                continue
            lines.append(f'  File "{file}", line {line}, in {function}')
            if source := linecache.getline(file, int(line)).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)
