"""How values appear in a message: small ones themselves, unless they may be secrets."""

import math
import numbers
import re
from typing import Any

import numpy as np

from commcheck._base import clip
from commcheck._ops.values.scalars import SPELLINGS, hash_bytes

_LONGEST_TEXT, _MOST_ELEMENTS = 80, 8
_SECRET_NAME = re.compile(
    r"pass(w|phrase|\b)|pwd|secret|credential|auth(?!or\b)|cookie|private|dsn|token(?!iz)|key\b",
    re.IGNORECASE,
)
_SECRET_TEXT = re.compile(r"[A-Za-z0-9]{20}|://[^/]*@|[?&]\w+=")


def name_path(path: str) -> str:
    return path.removeprefix(".") or "the value"


def name_key(key: Any) -> str:
    if type(key) is tuple:
        return f"({', '.join(map(name_key, key))})"
    if isinstance(key, str):
        return clip(str.__repr__(key), 100)
    return show_scalar(key, "") if type(key) in SPELLINGS else f"<{type(key).__name__}>"


def show_scalar(value: Any, path: str) -> str:
    if isinstance(value, str | bytes | bytearray):
        text = repr(str(value) if isinstance(value, str) else bytes(value[: _LONGEST_TEXT + 1]))
        if len(value) <= _LONGEST_TEXT and not (
            _SECRET_NAME.search(path) or _SECRET_TEXT.search(text)
        ):
            return text
        kind = "string" if isinstance(value, str) else "bytes"
    elif isinstance(value, numbers.Rational) and _bits(value) > 200:
        kind = "number"
    else:
        # In full, or NumPy's float32 0.1 would look like Python's 0.1, which it does not equal.
        return clip(str(value.item() if isinstance(value, np.generic) else value), _LONGEST_TEXT)
    return f"{kind}, digest {hash_bytes(SPELLINGS[type(value)](value).encode())[:16]}"


def show_elements(array: Any) -> str:
    """Nothing unless they are few numbers."""
    if math.prod(array.shape) > _MOST_ELEMENTS or getattr(array.dtype, "kind", "f") not in "biufc":
        return ""
    return f": {array.tolist()}"


def _bits(value: numbers.Rational) -> int:
    return int(value.numerator).bit_length() + int(value.denominator).bit_length()
