"""Finds the installed modules that a test module imports and the fork server may load for it."""

import builtins
import contextlib
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from commcheck.testing._shipping import installed_modules

_SET_FOR_EACH_RUN = re.compile(r"RANK|WORLD_SIZE|MASTER_|COMMCHECK_|TORCHELASTIC_")


@contextlib.contextmanager
def shareable_imports() -> Iterator[list[str]]:
    """Yields a list that afterwards holds what the block imported and ranks can share.

    That leaves out modules that look up their rank when imported, as Lightning does, and those
    that import them. If a thread or a GPU driver started it leaves out all, since forks lose those.
    """
    loaded, threads = set(sys.modules), _thread_count()
    personal: set[str] = set()
    plain_environ, plain_import = type(os.environ), builtins.__import__

    def is_personal(name: str) -> bool:
        return bool(name) and (name in personal or is_personal(name.rpartition(".")[0]))

    class WatchedEnviron(plain_environ):  # type: ignore[valid-type, misc]
        def __getitem__(self, key: str) -> object:
            if _SET_FOR_EACH_RUN.search(key):
                personal.update(_being_imported() - loaded)
            return super().__getitem__(key)

    def watched_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        module = plain_import(name, globals, locals, fromlist, level)
        if personal:
            base = getattr(module, "__name__", name) if fromlist else name
            if any(is_personal(f"{base}.{item}") for item in fromlist or [""]):
                personal.update(_being_imported() - loaded)
        return module

    names: list[str] = []
    os.environ.__class__, builtins.__import__ = WatchedEnviron, watched_import
    try:
        yield names
    finally:
        os.environ.__class__ = plain_environ
        if builtins.__import__ is watched_import:  # else a module has hooked in behind us
            builtins.__import__ = plain_import
    new = installed_modules([n for n in list(sys.modules) if not (n in loaded or is_personal(n))])
    if new and _thread_count() <= threads and not _uses_gpu_driver():
        names += new


def _being_imported() -> set[str]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return {f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>"}


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


def _uses_gpu_driver() -> bool:
    files = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
    return any(file.startswith(("/dev/nvidia", "/dev/kfd")) for file in files)
