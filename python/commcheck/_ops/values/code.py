"""Functions, classes and Python modules as nodes.

What a library exports is known by its name. The program's own code is known by its contents,
since one name can stand for different things on different ranks.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

from commcheck._base import is_users
from commcheck._ops.values.node import Fields, Node, name_class, name_in
from commcheck._ops.values.scalars import is_plain

CODE = (
    type,
    types.FunctionType,
    types.BuiltinFunctionType,
    types.MethodType,
    types.CodeType,
    types.ModuleType,
    functools.partial,
)

_CODE_PARTS = (
    *("co_code", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
)
_ANNOTATIONS = ("__annotate__", "__annotate_func__")  # functions, since Python 3.14
# What a named tuple, a TypedDict or a class with slots has declared.
_DECLARATIONS = (
    *("_field_defaults", "__required_keys__", "__optional_keys__", "__slots__", "__match_args__"),
)
_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE


def take_code_apart(value: Any) -> Node:
    if isinstance(value, types.CodeType):
        return _of_code(value)
    if isinstance(value, types.ModuleType):
        names = [name for name in vars(value) if name[:1] != "_"]
        return _of_module(value, names)
    if isinstance(value, functools.partial):
        parts = {"func": value.func, "args": value.args, "keywords": value.keywords}
        return Node(name_class(type(value)), Fields.of(parts | vars(value)))
    if isinstance(value, types.MethodType):
        return Node("method", Fields.of({"__func__": value.__func__, "__self__": value.__self__}))
    name = name_in(value.__module__, value.__qualname__)
    if isinstance(value, type):
        return Node(f"class {name}") if is_library_class(value) else _of_class(value)
    if isinstance(value, types.FunctionType):
        if is_users(value.__code__.co_filename):
            return _of_function(value, with_globals=True)
        return Node(f"function {name}") if _is_exported(value) else _of_function(value)
    owner = value.__self__
    if isinstance(owner, types.ModuleType) or type(owner).__module__ == "pybind11_builtins":
        owner = None
    if owner is None or type(owner).__name__ == "PyCapsule":
        return Node(f"function {name}")
    return Node(f"method {name}", Fields.of({"__self__": owner}))


def is_library_class(kind: type) -> bool:
    """Not one that a library's factory has made, which the name does not identify."""
    module = sys.modules.get(kind.__module__)
    if module is None or _is_users_module(module):
        return False
    return _is_exported(kind) or not (
        "__dict__" in dir(kind) or any(map(inspect.isfunction, vars(kind).values()))
    )


def _is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return module.__name__ == "__main__" or (
        isinstance(file, str) and file.endswith(".py") and is_users(file)
    )


def _is_exported(value: Any) -> bool:
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _of_module(module: types.ModuleType, names: list[str]) -> Node:
    members = vars(module) if _is_users_module(module) else {}
    used = {name: _resolved(members[name]) for name in names if name in members}
    return Node(f"module {module.__name__}", Fields.of(used))


def _resolved(value: Any) -> Any:
    """A `lazy import` may have been used on some ranks only."""
    return value.resolve() if type(value) is getattr(types, "LazyImportType", None) else value


def _of_code(code: types.CodeType) -> Node:
    """Without its place in the file. Constants keep their type: `x * 1` is not `x * 1.0`."""
    parts: dict[str, Any] = {"co_consts": [_constant(each) for each in code.co_consts]}
    parts |= {name: getattr(code, name, None) for name in _CODE_PARTS}
    return Node("code", Fields.of(parts | {"co_flags": code.co_flags & _FLAGS}))


def _constant(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_constant, value))
    return repr(value) if type(value) in (float, complex, bool) else [value]


def _of_function(function: types.FunctionType, with_globals: bool = False) -> Node:
    code = function.__code__
    parts = Fields.of({"__code__": code, "__defaults__": function.__defaults__})
    parts[".__kwdefaults__"] = function.__kwdefaults__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            parts[f".<variable {name}>"] = cell.cell_contents
    if with_globals:
        names = [name for each in _nested(code) for name in each.co_names]
        for name in _globals_read_by(code):
            if name in function.__globals__:
                value = _resolved(function.__globals__[name])
                is_module = isinstance(value, types.ModuleType)
                parts[f".<global {name}>"] = _of_module(value, names) if is_module else value
    parts |= Fields.of({name: each for name, each in vars(function).items() if name[:1] != "_"})
    return Node(f"function {name_in(function.__module__, function.__qualname__)}", parts)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _globals_read_by(code: types.CodeType) -> list[str]:
    steps = (step for each in _nested(code) for step in dis.get_instructions(each))
    return [step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")]


def _of_class(kind: type) -> Node:
    """Methods count without their globals: a model that logs on rank 0 is the same model."""
    parts = Fields({".__bases__": kind.__bases__})
    for name, member in vars(kind).items():
        if name in _ANNOTATIONS:
            continue
        if isinstance(member, property):
            member = member.fget
        elif isinstance(member, functools.cached_property):
            member = member.func
        elif isinstance(member, staticmethod | classmethod):
            member = member.__func__
        if isinstance(member, types.FunctionType):
            if name[:1] != "_" or not _is_added(member):
                parts[f".{name}"] = _of_method(member)
        elif name[:1] == "_":
            if isinstance(member, functools._lru_cache_wrapper):
                parts[f".{name}"] = _of_method(member.__wrapped__)
            elif name in _DECLARATIONS or (name[:2] != "__" and _is_setting(member)):
                parts[f".{name}"] = member
        elif not hasattr(type(member), "__set__"):  # not a slot
            parts[f".{name}"] = member
    if dataclasses.is_dataclass(kind):
        bases = filter(dataclasses.is_dataclass, kind.__bases__)
        inherited = [field for base in bases for field in dataclasses.fields(base)]
        own = [field for field in dataclasses.fields(kind) if field not in inherited]
        parts[".<fields>"] = [_of_field(field) for field in own]
    return Node(f"class {name_class(kind)}", parts)


def _is_added(method: types.FunctionType) -> bool:
    """Those that dataclasses, enums and namedtuples add follow from the rest."""
    code = getattr(inspect.unwrap(method), "__code__", method.__code__)
    return code.co_filename == "<string>" or not is_users(code.co_filename)


def _is_setting(member: Any) -> bool:
    """Of a private attribute. Others are more often caches, which ranks fill differently."""
    return is_plain(member) or isinstance(member, type | functools.partial)


def _of_method(method: Any) -> Any:
    """Without globals, also in the function that a decorator has wrapped."""
    if not isinstance(method, types.FunctionType):
        return method
    summary, parts = _of_function(method)
    if (inner := vars(method).get("__wrapped__")) is not None and isinstance(parts, Fields):
        parts |= {step: _of_method(inner) for step, part in parts.items() if part is inner}
    return Node(summary, parts)


def _of_field(field: dataclasses.Field[Any]) -> Node:
    defaults = {"default": field.default, "default_factory": field.default_factory}
    parts = {
        name: _of_method(value)
        for name, value in defaults.items()
        if field.compare and value is not dataclasses.MISSING
    }
    return Node(f"field {field.name}", Fields.of(parts))
