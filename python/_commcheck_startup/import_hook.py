"""Runs code once the program has imported torch, and with it `torch.distributed`.

A script may set variables that torch reads as it loads, so the guard must not load it.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False  # typing takes longer to import than Python takes to start
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_actions: dict[str, list[Callable[[], None]]] = {}  # by the name of the module


def after_torch(action: Callable[[], None]) -> None:
    after_import("torch", action)


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs `action` as the module's import ends, or now if it has."""
    if sys.modules.get(name) is not None:
        __import__(name)  # waits, if another thread is still importing it
        action()
        return
    if action not in _actions.setdefault(name, []):
        _actions[name].append(action)
    # It is never taken out, since an import on another thread would then skip a finder.
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    _searching = False  # Python holds the import lock while it asks a finder

    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _actions.get(name) or cls._searching:
            return None
        from importlib.util import find_spec

        cls._searching = True
        try:
            spec = find_spec(name)
        finally:
            cls._searching = False
        # The caller may only be asking whether torch is there, so the actions wait for the loader.
        if spec is not None and hasattr(spec.loader, "exec_module"):
            _act_after(spec.loader)
        return spec


def _act_after(loader: Any) -> None:
    load = loader.exec_module

    def load_and_act(module: ModuleType) -> None:
        load(module)
        if actions := _actions.get(module.__name__):  # one loader may serve a whole archive
            vars(loader).pop("exec_module", None)
            while actions:
                actions.pop(0)()

    loader.exec_module = load_and_act
