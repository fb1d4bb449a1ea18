"""Carries a function to the ranks, with what they need to import its module.

A test module is often not importable by name, and only pytest's loader makes its assertions
explain themselves. So ranks load the caller's own modules from the files that the caller used.
"""

import ast
import functools
import io
import linecache
import marshal
import os
import pickle
import site
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

_INSTALLED = tuple(
    os.path.join(directory, "")
    for directory in (
        sysconfig.get_path("stdlib"),
        site.getusersitepackages(),
        *site.getsitepackages(),
    )
)


@dataclass(frozen=True)
class _Source:
    file: str | None  # None for a package that is only a directory
    search_path: list[str] | None
    rewrite: bool = False
    code: bytes | None = None  # saves each rank from rewriting the file again


@dataclass(frozen=True)
class PackedValue:
    pickled: bytes
    sources: dict[str, _Source]
    cells: dict[str, list[str]]  # source that is in no file, as in a notebook

    def open(self) -> Any:
        for name, lines in self.cells.items():
            linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
        sys.meta_path.insert(0, _SourceFinder(self.sources))
        value, script_globals = pickle.loads(self.pickled)
        # Plain pickle, which object collectives use, looks for a script's classes there.
        vars(sys.modules["__main__"]).update(script_globals)
        return value


def pack(value: object) -> PackedValue:
    pickler = _FunctionPickler(buffer := io.BytesIO())
    # The dictionary fills while the value is pickled.
    pickler.dump((value, pickler.script_globals))
    return PackedValue(buffer.getvalue(), _sources(pickler.modules), pickler.cells)


def installed_modules(names: Iterable[str]) -> list[str]:
    """Those of the loaded modules that belong to Python or to an installed package."""
    return [n for n, spec in _specs(names).items() if (spec.origin or "").startswith(_INSTALLED)]


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.cells: dict[str, list[str]] = {}
        self.script_globals: dict[str, object] = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, CodeType):
            if not os.path.exists(obj.co_filename):
                self.cells[obj.co_filename] = linecache.getlines(obj.co_filename)
            # cloudpickle would drop the file name, and tracebacks their source lines.
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, MethodType) and getattr(obj.__self__, obj.__name__, None) == obj:
            return getattr, (obj.__self__, obj.__name__)
        if isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__)
            name = obj.__name__
            if vars(sys.modules["__main__"]).get(name) is obj:
                self.script_globals[name] = obj
            if isinstance(obj, FunctionType) and _is_misnamed_global(obj):
                return getattr, (sys.modules[obj.__module__], name)
        return super().reducer_override(obj)


def _is_misnamed_global(function: FunctionType) -> bool:
    """Decorators such as Hypothesis's leave a qualified name by which pickle finds nothing."""
    module, name = function.__module__, function.__name__
    return (
        name != function.__qualname__
        and module != "__main__"
        and getattr(sys.modules.get(module), name, None) is function
    )


def _specs(names: Iterable[str]) -> dict[str, ModuleSpec]:
    specs = {}
    for name in names:
        if issubclass(type(module := sys.modules.get(name)), ModuleType):
            # Plain attribute access would make a lazy module load.
            spec = object.__getattribute__(module, "__dict__").get("__spec__")
            if spec is not None and spec.name == name:
                specs[name] = spec
    return specs


def _sources(used: set[str]) -> dict[str, _Source]:
    specs = _specs(list(sys.modules))
    sources = {}
    for name, spec in specs.items():
        file = spec.origin or ""
        rewrite = type(spec.loader).__name__ == "AssertionRewritingHook"
        if not (rewrite or type(spec.loader) is SourceFileLoader):
            continue
        if name.partition(".")[0] == "commcheck":
            continue
        if file.startswith(_INSTALLED) and not (rewrite and name in used):
            continue
        code = _rewritten(file, os.stat(file).st_mtime_ns) if rewrite and name in used else None
        sources[name] = _Source(file, _search_path(spec), rewrite, code)
    for name in list(sources):
        while name := name.rpartition(".")[0]:
            parent = specs.get(name)
            if parent is None or not parent.has_location:
                sources[name] = _Source(None, (parent and _search_path(parent)) or [])
    return sources


def _search_path(spec: ModuleSpec) -> list[str] | None:
    locations = spec.submodule_search_locations
    return None if locations is None else list(locations)


@functools.lru_cache(maxsize=32)
def _rewritten(file: str, modified: int = 0) -> bytes:
    from _pytest.assertion.rewrite import rewrite_asserts

    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True))


class _RewritingLoader(SourceFileLoader):
    def __init__(self, name: str, file: str, code: bytes | None) -> None:
        super().__init__(name, file)
        self._code = code

    def get_code(self, fullname: str) -> CodeType:
        code: CodeType = marshal.loads(self._code or _rewritten(self.path))
        return code


class _SourceFinder:
    def __init__(self, sources: dict[str, _Source]) -> None:
        self._sources = sources

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        source = self._sources.get(name)
        if source is None:
            return None
        if source.file is None:
            spec = ModuleSpec(name, None)
            spec.submodule_search_locations = source.search_path
            return spec
        loader = _RewritingLoader(name, source.file, source.code) if source.rewrite else None
        return spec_from_file_location(
            name, source.file, loader=loader, submodule_search_locations=source.search_path
        )
