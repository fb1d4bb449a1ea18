"""The COMMCHECK_* environment variables, and time-outs as callers give them."""

import math
import numbers
import os
from datetime import timedelta
from typing import NamedTuple, TypeAlias

from commcheck._units import parse_duration

Timeout: TypeAlias = float | timedelta | None


class Settings(NamedTuple):
    timeout: float | None = None
    warn_after: float | None = None


def read() -> Settings:
    return Settings(_duration("COMMCHECK_TIMEOUT"), _duration("COMMCHECK_WARN_AFTER"))


def host_id() -> str:
    return os.environ.get("COMMCHECK_HOST_ID", "").strip()


def seconds(timeout: object, name: str = "timeout") -> float:
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    if isinstance(timeout, bool) or not isinstance(timeout, float | int | numbers.Real):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(timeout).__name__}")
    try:
        value = float(timeout)
    except OverflowError:  # an integer beyond any float
        value = -math.inf if timeout < 0 else math.inf
    if not value > 0:
        raise ValueError(f"{name} must be positive, not {value:g}")
    return value


def _duration(name: str) -> float | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if text.lower().removeprefix("+") in ("inf", "infinity"):
        return math.inf
    try:
        duration = parse_duration(text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return seconds(duration, name)
