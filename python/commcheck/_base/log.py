"""Messages that must be seen, also where a program has quietened all ranks but the first."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Iterator

logger = logging.getLogger("commcheck")


def warn(text: str, error: BaseException | None = None) -> bool:
    """Logs `text` with the time. Returns whether it went to standard error.

    Only a level set on the `commcheck` logger itself silences it.
    """
    if logger.level > logging.WARNING:
        return False
    handlers = list(_handlers()) if logger.isEnabledFor(logging.WARNING) else []
    if not handlers:
        write(text if error is None else f"{text}\n{_traceback(error)}")
        return True
    logger.warning("%s", _dated(text), exc_info=error)
    return any(getattr(each, "stream", None) is sys.__stderr__ for each in handlers)


def write(text: str) -> None:
    """Straight to standard error: it takes no lock, and no setting silences it."""
    with contextlib.suppress(OSError):
        os.write(2, f"{_dated(text)}\n".encode(errors="backslashreplace"))


def _dated(text: str) -> str:
    return f"[{time.strftime('%Y-%m-%d %H:%M:%S')}] {text}"


def _traceback(error: BaseException) -> str:
    return logging.Formatter().formatException((type(error), error, error.__traceback__))


def _handlers() -> Iterator[logging.Handler]:
    """Those that would show a warning."""
    each: logging.Logger | None = logger
    while each is not None:
        for handler in each.handlers:
            if handler.level <= logging.WARNING and not isinstance(handler, logging.NullHandler):
                yield handler
        each = each.parent if each.propagate else None
