"""The COMMCHECK_GUARD environment variable."""

import os

NAME = "COMMCHECK_GUARD"

_MODES = {"strict", "data"}
_ON = {"1", "true", "on", "yes"}
_OFF = {"0", "false", "off", "no"}


def read() -> set[str] | None:
    """The modes that it asks for beside the default one, or None if it is off."""
    text = os.environ.get(NAME, "")
    # Docker's --env-file keeps a value's quotes.
    words = set(text.lower().strip().strip("'\"").replace(",", " ").split())
    if words <= _OFF:
        return None
    if words <= _ON | _MODES:
        return words & _MODES
    raise ValueError(f"{NAME}={text!r} is not one of 1, strict, data, 'strict,data' and 0")


def write(*, strict: bool, data: bool) -> None:
    os.environ[NAME] = ",".join(["strict"] * strict + ["data"] * data) or "1"
