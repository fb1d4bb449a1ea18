"""Settings: the COMMCHECK_* variables, time-outs as callers give them, and NCCL's own."""

import math
import numbers
import os
import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, TypeAlias

from commcheck._base.units import parse_duration

Timeout: TypeAlias = float | timedelta | None

_ON, _OFF = ("", "1", "on", "true", "yes"), ("0", "off", "false", "no")


class Settings(NamedTuple):
    timeout: float | None = None
    warn_after: float | None = None


def read() -> Settings:
    for name in ("COMMCHECK_LINKS", "COMMCHECK_PORTS"):
        if (text := _switch(name)) not in _ON + _OFF:
            raise ValueError(f"{name} must be 0 or 1, not {text!r}")
    return Settings(_duration("COMMCHECK_TIMEOUT"), _duration("COMMCHECK_WARN_AFTER"))


def allows_ports() -> bool:
    return _switch("COMMCHECK_PORTS") in _ON


def allows_links() -> bool:
    """Links are not encrypted, so they must not carry what the job has asked Gloo to encrypt."""
    encrypted = os.environ.get("GLOO_DEVICE_TRANSPORT") == "TCP_TLS"
    return allows_ports() and _switch("COMMCHECK_LINKS") in _ON and not encrypted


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


def nccl_file_settings(environ: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What NCCL takes from `nccl.conf` for variables that are not set. The first mention holds."""
    home = environ.get("HOME")
    own = environ.get("NCCL_CONF_FILE") or (home and f"{home}/.nccl.conf")
    found: dict[str, str] = {}
    for path in filter(None, (own, "/etc/nccl.conf")):
        try:
            text = Path(path).read_bytes().decode(errors="replace")
        except OSError:
            continue
        for line in text.split("\n"):
            name, equals, value = line.removesuffix("\r").partition("=")
            if equals and re.fullmatch(r"NCCL_\w+", name):
                found.setdefault(name, value)
    return found


def nccl_shares_gpus(settings: Mapping[str, str], version: str | None) -> bool:
    """Whether NCCL lets this rank use a GPU with others. An unknown version is taken for new."""
    switch = settings.get("NCCL_MULTI_RANK_GPU_ENABLE", "")
    enabled = re.match(r"\s*[+-]?(0[xX]0*[1-9a-fA-F]|0*[1-9])", switch)  # as C reads a number
    release = [int(number) for number in re.findall(r"\d+", version or "")]
    return bool(enabled) and (not release or release >= [2, 30])


def _switch(name: str) -> str:
    return os.environ.get(name, "").strip().lower()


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
