"""Helpers for tests that compare the errors of several ranks."""

import time
from typing import NamedTuple

from commcheck import CommCheckError
from commcheck.testing import Lost


class Outcome(NamedTuple):
    error: CommCheckError | None
    seconds: float


def attempt(call, *arguments, **options):
    start = time.monotonic()
    try:
        call(*arguments, **options)
    except CommCheckError as error:
        return Outcome(error.with_traceback(None), time.monotonic() - start)
    return Outcome(None, time.monotonic() - start)


def one_verdict(results, kind, ranks):
    """Checks that every rank that returned an outcome raised the same error; gives its text."""
    outcomes = [r for r in results if r is not None and not isinstance(r, Lost)]
    assert outcomes
    for error, _ in outcomes:
        assert type(error) is kind, error
        assert error.ranks == tuple(ranks), error
        assert str(error) == str(outcomes[0].error)
    return str(outcomes[0].error)
