"""Takes any value but a scalar apart, or raises where it cannot see all of it."""

import collections
import copyreg
import dataclasses
import enum
import functools
import types
import weakref
from collections.abc import Mapping, Set
from datetime import datetime, timezone
from pathlib import PurePath
from typing import Any

import numpy as np

from commcheck._ops.classes import attributes_of, is_a, package_of
from commcheck._ops.values.arrays import is_array, take_array_apart
from commcheck._ops.values.code import CODE, take_code_apart
from commcheck._ops.values.modules import is_module, take_module_apart
from commcheck._ops.values.node import Fields, Node, name_class
from commcheck._ops.values.scalars import is_plain

_CONTAINERS: dict[type, str] = {
    list: "list",
    tuple: "tuple",
    set: "set",
    frozenset: "set",
    dict: "mapping",
    types.MappingProxyType: "mapping",
    type({}.keys()): "set",
}
# Each of these can equal a dict, although two of one kind differ in more than their items.
DICT_KINDS = (collections.OrderedDict, collections.defaultdict, collections.Counter)


def take_apart(value: Any, strict: bool) -> Node:
    """Unless `strict`, the `DICT_KINDS` are no more than their items."""
    kind = type(value)
    if kind in _CONTAINERS:
        return Node(_CONTAINERS[kind], value)
    if kind is Node:
        return value  # type: ignore[no-any-return]
    if kind in DICT_KINDS:
        return _of_dict_kind(value, strict)
    if isinstance(value, enum.Enum):
        return Node(f"{name_class(kind)}.{value.name}", Fields({".value": value.value}))
    if is_array(value):
        return take_array_apart(value)
    if isinstance(value, CODE):
        return take_code_apart(value)
    if is_module(value):
        return take_module_apart(value)
    if is_a(value, "torch", "Size"):
        return Node("tuple", value)
    if kind.__name__ == "TypeAliasType":  # pickle would keep only its name
        return Node(f"type {value.__name__}", Fields.of({"__value__": value.__value__}))
    if kind is type({}.values()):
        return Node("values", list(value))
    if kind is weakref.ref:
        return Node("weak reference", Fields({"()": value()}))
    if kind is memoryview:
        return Node("memoryview", Fields({"": np.asarray(value)}))
    if isinstance(value, PurePath) and package_of(kind) == "pathlib":
        return Node("path", Fields({"": str(value)}))
    if kind is datetime and value.utcoffset() is not None:
        return Node(f"moment {value.astimezone(timezone.utc).isoformat()}")
    summary = name_class(kind)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        summary += f"({', '.join(value._fields)})"
    return Node(summary, Fields(_parts_of(value) | {".__class__": kind}))


def _of_dict_kind(value: Any, strict: bool) -> Node:
    attributes = attributes_of(value)
    attributes.pop("_metadata", None)  # the versions in a state dict
    if strict and isinstance(value, collections.OrderedDict):
        attributes["<order>"] = list(value)
    if strict and isinstance(value, collections.defaultdict):
        attributes["default_factory"] = value.default_factory
    items = Node("mapping", value)
    return Node("mapping", Fields({"": items} | Fields.of(attributes))) if attributes else items


def _parts_of(value: Any) -> dict[str, Any]:
    attributes = _lasting(value, attributes_of(value))
    if isinstance(value, Mapping):
        kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        if isinstance(value, collections.defaultdict):
            attributes["default_factory"] = value.default_factory
        return {"": kind(value.items())} | Fields.of(attributes)
    if isinstance(value, Set):
        return {"": Node("set", value)} | Fields.of(attributes)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return Fields.of(dict(zip(value._fields, value, strict=True)) | attributes)
    if dataclasses.is_dataclass(value) and not isinstance(value, list | BaseException):
        fields = dataclasses.fields(value)
        attributes |= {each.name: getattr(value, each.name, None) for each in fields}
        ignored = {each.name for each in fields if not each.compare}
        return Fields.of({name: item for name, item in attributes.items() if name not in ignored})
    if "__wrapped__" in attributes:  # a decorator's object, which pickles by name or not at all
        return Fields.of(
            {n: a for n, a in attributes.items() if n[:2] != "__" or n == "__wrapped__"}
        )
    parts = _pickled_state(value)
    if not any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1]):
        # Classes leave functions out of their state only because pickle cannot take them.
        for name, item in attributes.items():
            if isinstance(item, CODE) or (name[:1] != "_" and is_plain(item)):
                parts.setdefault(f".{name}", item)
    return parts


def _pickled_state(value: Any) -> dict[str, Any]:
    """What pickle would keep of it. Pickles of equal objects can differ."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return {".<name>": reduced}
    make, arguments, state, items, pairs = [*reduced, None, None, None][:5]
    if isinstance(state, dict) and all(isinstance(name, str) for name in state):
        parts = Fields.of(_lasting(value, state))
    else:
        parts = Fields({} if state is None else {".<state>": state})
    rest = {"": list(items or ()), ".<items>": dict(pairs or ())}
    return parts | rest | {".<arguments>": arguments, ".<constructor>": make}


def _lasting(value: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """A cached property may have been read on one rank only."""
    return {
        name: item
        for name, item in attributes.items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
