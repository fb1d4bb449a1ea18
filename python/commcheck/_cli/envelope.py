"""The commands' own messages. They cross the very links under test, so they carry a checksum."""

import base64
import json
import zlib
from typing import Any


class DamagedError(ValueError):
    """The bytes are not those that were sealed."""


def seal(value: Any) -> Any:
    """One line of bytes. torch's stubs would have the store take only `str`."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode()))


def unseal(data: bytes) -> Any:
    try:
        return json.loads(zlib.decompress(base64.b64decode(data, validate=True)))
    except (ValueError, zlib.error):
        raise DamagedError("a message changed on its way to or from the store") from None
