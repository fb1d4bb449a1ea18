"""JSON under a checksum, for whatever crosses the store."""

import base64
import json
from collections.abc import Iterable
from typing import Any

from commcheck._native import crc32c


def seal(content: object, key: str) -> bytes:
    """One line of JSON under a checksum that also covers the key that it is stored under."""
    body = json.dumps(content, separators=(",", ":")).encode()
    return _checksum(body, key) + body


def unseal(line: bytes, key: str) -> Any:
    """The content, or None if the line is damaged or belongs elsewhere."""
    return parse(line[8:]) if line[:8] == _checksum(line[8:], key) else None


def pack(values: Iterable[bytes]) -> list[str]:
    return [base64.b64encode(value).decode() for value in values]


def unpack(texts: Iterable[str]) -> list[bytes]:
    return [base64.b64decode(text) for text in texts]


def _checksum(body: bytes, key: str) -> bytes:
    return b"%08x" % crc32c.extend(body, crc32c.extend(key.encode()))


def parse(body: bytes) -> Any:
    try:
        return json.loads(body.decode())
    except (ValueError, RecursionError):
        return None
