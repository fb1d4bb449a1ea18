"""What the command lines of bench and doctor share."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def without_line_ends(argv: list[str]) -> list[str]:
    """A script saved with CRLF leaves a carriage return on, or after, a command's last word."""
    return [word.rstrip("\r\n") for word in argv if word != "\r"]


def explained(read: Callable[[str], T]) -> Callable[[str], T]:
    """argparse drops a ValueError's message; this keeps it."""

    def convert(text: str) -> T:
        try:
            return read(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def keyword(text: str) -> str:
    return text.strip().lower()


@explained
def path(text: str) -> str:
    """Shells leave the tilde in `--flag=~/name`."""
    if not text:
        raise ValueError("the path is empty")
    return os.path.expanduser(text)


def escape_unencodable_output() -> None:
    """A host's name or a path need not fit the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
