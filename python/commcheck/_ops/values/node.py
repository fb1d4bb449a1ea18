"""One level of a value: what it is, and the values inside it."""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

Keyed: TypeAlias = Mapping[Any, Any] | Set[Any]


class Fields(dict[str, Any]):
    """Values by the step that leads to them in a path, such as `.weight`."""

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Fields":
        return cls({f".{name}": value for name, value in attributes.items()})


class Node(NamedTuple):
    summary: str
    children: Sequence[Any] | Keyed | None = None


def name_class(kind: type) -> str:
    return name_in(kind.__module__, kind.__qualname__)


def name_in(module: object, name: str) -> str:
    """A spawned process knows the main module under another name."""
    return name if module in ("builtins", "__main__", "__mp_main__", None) else f"{module}.{name}"
