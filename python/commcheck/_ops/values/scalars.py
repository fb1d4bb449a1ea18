"""One spelling for equal scalars: `1` and `1.0` have the same, and so have all NaNs."""

import hashlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

_LONGEST_SPELLED = 100


def hash_bytes(data: Any) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _float(value: float) -> str:
    return hex(int(value)) if value.is_integer() else value.hex()


def _ratio(value: Any) -> str:
    try:
        above, below = value.as_integer_ratio()
    except (OverflowError, ValueError):  # not finite
        return float(value).hex()
    if below == 1:
        return hex(above)
    fits_float = above.bit_length() <= 53 and (above / below).as_integer_ratio() == (above, below)
    return (above / below).hex() if fits_float else f"{above:x}/{below:x}"


def _complex(value: Any) -> str:
    return f"{_ratio(value.real)} {_ratio(value.imag)}j" if value.imag else _ratio(value.real)


def _string(value: str) -> str:
    if len(value) <= _LONGEST_SPELLED:
        return ascii(value)
    return f"string {hash_bytes(value.encode(errors='surrogatepass'))}"


def _bytes(value: Any) -> str:
    return f"bytes {hash_bytes(value)}"


# By exact type, since a subclass may hold more. No spelling has a line break.
SPELLINGS: dict[type, Callable[[Any], str]] = {
    type(None): repr,
    int: hex,
    bool: hex,
    float: _float,
    complex: _complex,
    Fraction: _ratio,
    Decimal: _ratio,
    str: _string,
    bytes: _bytes,
    bytearray: _bytes,
    np.bool_: lambda value: hex(bool(value)),
    np.str_: lambda value: _string(str(value)),
    np.bytes_: _bytes,
    **{np.dtype(code).type: hex for code in np.typecodes["AllInteger"]},
    **{np.dtype(code).type: _ratio for code in np.typecodes["Float"]},
    **{np.dtype(code).type: _complex for code in np.typecodes["Complex"]},
}


def is_plain(value: Any) -> bool:
    """Whether this is a scalar, or a list or tuple of scalars."""
    if type(value) in (list, tuple):
        return all(type(item) in SPELLINGS for item in value)
    return type(value) in SPELLINGS
