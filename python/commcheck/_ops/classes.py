"""Looks at objects of other packages without importing those."""

import contextlib
from types import MemberDescriptorType
from typing import Any

_ALIASES = {"pytorch_lightning": "lightning", "lightning_fabric": "lightning"}


def package_of(kind: type) -> str:
    package = str(kind.__module__).partition(".")[0]
    return _ALIASES.get(package, package)


def is_a(value: object, package: str, *names: str) -> bool:
    """Like `isinstance`, but not misled by a wrapper that claims its content's `__class__`."""
    return any(
        kind.__name__ in names and package_of(kind) == package for kind in type(value).__mro__
    )


def attributes_of(value: object) -> dict[str, Any]:
    """Those in its `__dict__` and in its slots."""
    found = dict(getattr(value, "__dict__", {}))
    for kind in type(value).__mro__:
        if "__slots__" in vars(kind):
            for name, slot in vars(kind).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # not set
                        found[name] = slot.__get__(value)
    return found
