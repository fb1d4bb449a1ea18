"""Keeps torch.compile out of commcheck's functions. torch is never imported here."""

import abc
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

from _commcheck_startup.import_hook import after_import

F = TypeVar("F", bound=Callable[..., Any])

_unmarked: list[CodeType] = []


def untraced(function: F) -> F:
    """Makes a call of `function` one graph break, and runs all that it calls uncompiled.

    Unlike `torch.compiler.disable` it adds no frame, and works before torch is imported.
    """
    vars(function)["_torchdynamo_disable"] = True
    _unmarked.append(function.__code__)
    after_import("torch._dynamo", _mark)
    return function


def unseen_by_compiler(function: Callable[..., None]) -> Callable[..., None]:
    """Like `untraced`, but no graph break: a graph leaves the call out."""
    is_compiling = sys.modules["torch"].compiler.is_compiling

    @untraced
    def call(*arguments: Any) -> None:
        if not is_compiling():
            function(*arguments)

    del vars(call)["_torchdynamo_disable"]
    return call


def _mark() -> None:
    frames = sys.modules["torch._C"]._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        while _unmarked:
            frames.set_code_exec_strategy(_unmarked.pop(), frames._FrameExecStrategy(skip, skip))
    else:
        _skip_package()
        while _unmarked:
            frames.skip_code(_unmarked.pop())


@functools.cache
def _skip_package() -> None:
    """Before torch 2.7 a mark does not cover what a function calls. This file must stay open."""
    rules: Any = sys.modules.get("torch._dynamo.skipfiles")
    rules = rules or sys.modules["torch._dynamo.trace_rules"]
    own = Path(__file__)
    entries = {*own.parent.iterdir(), *own.parents[1].iterdir()} - {own, own.parent}
    rules.SKIP_DIRS += map(str, entries)
    rules._recompile_re()
    # Since Python 3.11 these have no file by which the compiler would know to skip them.
    _unmarked.extend(
        each.__code__ for each in (abc.ABCMeta.__instancecheck__, abc.ABCMeta.__subclasscheck__)
    )
