"""Keeps secrets out of reports. Each rank cleans its own facts, since only it knows its secrets."""

import os
import re
from collections.abc import Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")

HIDDEN = "(hidden)"
_SECRET_NAME = re.compile(
    r"TOKEN(?!IZER)|SECRET|PASSW|PASSPHRASE|CREDENTIAL|AUTHORIZATION|WEBHOOK|CONNECTION_STRING|_PWD"
    r"|(API|ACCESS|PRIVATE)KEY|(^|_)(KEYS?|PASS|PAT|AUTH|DSN|COOKIE)(_|$)",
    re.I,
)
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(r"(://[^\s?]+\?)[^\s'\"]+")
_SHORTEST_SECRET = 6  # hiding every "1" or "true" would hide the report
_LONGEST_TEXT = 1000
# Doctor acts on these, and a variable such as AUTH_HOST or AUTH_MODE can hold the same text.
_EXACT = ("id", "network_id", "token", "unshared", "launcher", "state", "kind", "problem", "stage")
_IP_ADDRESS = re.compile(r"(\d+\.){3}\d+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*(%.+)?")


def is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(facts: T, environ: Mapping[str, str] = os.environ) -> T:
    # Line by line, because a child's output is cut into lines, and a private key has many.
    values = (text for name, text in environ.items() if is_secret(name))
    secrets = {line.strip() for text in values for line in text.splitlines()}
    longest_first = sorted((s for s in secrets if len(s) >= _SHORTEST_SECRET), key=len)[::-1]

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _EXACT else clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        if not isinstance(value, str) or _IP_ADDRESS.fullmatch(value):
            return value
        for secret in longest_first:
            value = value.replace(secret, HIDDEN)
        value = _URL_CREDENTIALS.sub(HIDDEN, value)
        return _URL_QUERY.sub(rf"\1{HIDDEN}", value[:_LONGEST_TEXT])

    return cast(T, clean(facts))
